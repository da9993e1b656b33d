//! Commands for the user to paste. They lead to the cluster that this one was aimed at.

#[derive(Clone, Debug, Default)]
pub struct Shell {
    /// Such as `--context=production`.
    pub flags: Vec<String>,
}

impl Shell {
    pub fn kubectl(&self, namespace: &str, words: &[&str]) -> String {
        let scope = ["-n", namespace];
        let all = words.iter().copied().chain(scope).chain(self.flags.iter().map(String::as_str));
        all.fold("kubectl".into(), |line, word| format!("{line} {}", quote(word)))
    }
}

fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./=,:@".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.into();
    }
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_stays_one_word_and_the_context_is_kept() {
        let shell = Shell { flags: vec!["--context=my prod".into()] };
        assert_eq!(
            shell.kubectl("shop", &["logs", "a'; $(b)"]),
            r"kubectl logs 'a'\''; $(b)' -n shop '--context=my prod'"
        );
    }
}
