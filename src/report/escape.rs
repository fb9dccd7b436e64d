//! Keeps users' text from steering a terminal or beginning a line.

use std::borrow::Cow;
use std::io::{self, Write};

/// Control codes, Unicode's line breaks, and the marks that reorder what follows them.
fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Spells them as JSON does, so a line of JSON keeps its value.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '\n' => escaped.push_str("\\n"),
            '\r' => escaped.push_str("\\r"),
            '\t' => escaped.push_str("\\t"),
            c if is_unsafe(c) => escaped.push_str(&format!("\\u{:04x}", u32::from(c))),
            c => escaped.push(c),
        }
    }
    escaped.into()
}

/// Escapes each line that passes through. Every write must hold whole characters.
pub struct EscapeLines<W>(pub W);

impl<W: Write> Write for EscapeLines<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for (index, line) in String::from_utf8_lossy(bytes).split('\n').enumerate() {
            if index > 0 {
                self.0.write_all(b"\n")?;
            }
            self.0.write_all(escape(line).as_bytes())?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "é\x1b[2J\r\nerror: \t\0\x7f\u{85}\u{9b}\u{2028}\u{202e}\u{2067}";

    #[test]
    fn only_what_steers_a_terminal_is_changed() {
        let expected = r"é\u001b[2J\r\nerror: \t\u0000\u007f\u0085\u009b\u2028\u202e\u2067";
        assert_eq!(escape(HOSTILE), expected);
        let plain = "C:\\new \"größe\" 猫 שלום 👩\u{200d}🔬";
        assert_eq!(escape(plain), plain);
    }

    #[test]
    fn json_keeps_its_value_and_its_lines() {
        let (value, mut out) = (serde_json::json!({HOSTILE: [HOSTILE]}), Vec::new());
        serde_json::to_writer_pretty(EscapeLines(&mut out), &value).unwrap();
        let text = String::from_utf8(out).unwrap();
        assert_eq!(text.matches(is_unsafe).collect::<String>(), "\n".repeat(4));
        assert_eq!(text.parse::<serde_json::Value>().unwrap(), value);
    }
}
