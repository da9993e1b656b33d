#!/usr/bin/env bash
# Usage, from the top of the repository: docs/site/build.sh DIRECTORY MDBOOK...
#
# The pages link to examples and code outside docs/, which a site lacks. Those links are pointed at
# SOURCE_URL, where the repository's files can be read, or else at this checkout.
set -euo pipefail

destination=$1
shift
source_url=${SOURCE_URL:-file://${PWD// /%20}}

book=$(mktemp -d)
trap 'rm -rf "$book"' EXIT
cp -R docs "$book/src"
mv "$book"/src/site/* "$book"
rmdir "$book/src/site"

while read -r page; do
  sed -e "s|](\.\./\.\./|]($source_url/|g" "$page" >"$book/src/${page#docs/}"
done < <(find docs -mindepth 2 -name '*.md')
for page in docs/*.md; do
  sed -e "s|](\.\./|]($source_url/|g" "$page" >"$book/src/${page#docs/}"
done

"$@" build "$book" --dest-dir "$destination"
