//! The headline figures as bars, in SVG.

use std::fmt::Write;

use anyhow::Result;

use crate::{
    figures::{Figures, number},
    readers::{DEFAULT, RELAY, TUNED},
};

const PANELS: [(&str, &str); 6] = [
    ("rate 1", "Events a second, 1 row a transaction"),
    ("rate 100", "Events a second, 100 rows a transaction"),
    ("cpu 1", "CPU µs an event (less is better)"),
    ("memory 100", "Peak resident MiB (less is better)"),
    ("p99 2000", "p99 ms at 2,000 a second (less is better)"),
    ("start", "Start to first record, ms (less is better)"),
];
const BARS: [(&str, &str); 3] = [(RELAY, "#1a7f64"), (TUNED, "#6e7781"), (DEFAULT, "#afb8c1")];
const LONGEST_BAR: f64 = 190.0;

pub fn draw(figures: &Figures) -> Result<String> {
    let mut svg = String::from(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 340" font-family="sans-serif" font-size="13">
<rect width="800" height="340" fill="white"/>
"#,
    );
    for (index, (measure, title)) in PANELS.into_iter().enumerate() {
        let (left, top) = (15 + index % 2 * 395, 25 + index / 2 * 110);
        writeln!(svg, r#"<text x="{left}" y="{top}" font-weight="bold">{title}</text>"#)?;
        let bar =
            |(subject, colour)| Some((subject, colour, figures.get(measure, subject)?.median));
        let bars = Vec::from_iter(BARS.into_iter().filter_map(bar));
        let highest = bars.iter().map(|(.., value)| *value).fold(f64::MIN_POSITIVE, f64::max);
        for (row, (subject, colour, value)) in bars.into_iter().enumerate() {
            let (x, y, width) =
                (left + 135, top + 24 + row * 22, (value / highest * LONGEST_BAR).ceil());
            writeln!(
                svg,
                r#"<text x="{left}" y="{y}">{subject}</text><rect x="{x}" y="{}" width="{width}" height="16" fill="{colour}"/><text x="{}" y="{y}">{}</text>"#,
                y - 13,
                x as f64 + width + 6.0,
                number(value)
            )?;
        }
    }
    Ok(svg + "</svg>\n")
}
