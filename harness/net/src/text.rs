//! Helpers for text from the kernel and from child processes.

use itertools::Itertools;

/// The value of the first `name: value` line, as in /proc/self/status.
pub fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let (_, value) = fields.find(|(key, _)| key.trim() == name)?;
    Some(value.trim())
}

/// The string in a NUL-padded buffer.
pub fn until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// The last `count` lines that aren't blank, indented and without control characters.
pub fn last_lines(text: &str, count: usize) -> String {
    let lines = text.lines().map(str::trim_end);
    let shown = lines.filter(|line| !line.is_empty()).tail(count);
    let indent = |line: &str| format!("  {:.200}", line.replace(char::is_control, " "));
    shown.map(indent).join("\n")
}
