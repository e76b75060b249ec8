//! Reads commands out of what hookbench printed, as someone who copies them would.

/// Each as it stands on the screen, without its prompt.
pub fn commands(printed: &str) -> Vec<&str> {
    let paragraphs = printed.split("\n\n");
    paragraphs
        .filter_map(|paragraph| paragraph.strip_prefix("  $ "))
        .collect()
}

/// Those directly under the paragraph that has these words, as a script.
#[track_caller]
pub fn commands_after(words: &str, printed: &str) -> String {
    let has_words = |paragraph: &&str| unwrapped(paragraph).contains(words);
    let paragraphs = printed.split("\n\n").skip_while(|text| !has_words(text));
    let commands: Vec<&str> = paragraphs
        .skip(1)
        .map_while(|paragraph| paragraph.strip_prefix("  $ "))
        .collect();
    assert!(!commands.is_empty(), "nothing follows {words}:\n{printed}");
    commands.join("\n") + "\n"
}

pub fn unwrapped(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}
