//! Reads commands out of what hookbench printed, as someone who copies them would.

/// Each as it stands on the screen, without its prompt.
pub fn commands(printed: &str) -> Vec<&str> {
    let paragraphs = printed.split("\n\n");
    paragraphs
        .filter_map(|paragraph| paragraph.strip_prefix("  $ "))
        .collect()
}

pub fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
