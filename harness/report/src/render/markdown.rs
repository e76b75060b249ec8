//! GitHub-flavoured Markdown.

use itertools::Itertools;

use crate::document::{Block, Column, Document, Table};

pub fn render(document: &Document) -> String {
    document.blocks.iter().filter_map(block).join("\n\n") + "\n"
}

fn block(block: &Block) -> Option<String> {
    Some(match block {
        Block::Heading(text) => format!("## {}", escape(text)),
        Block::Table(found) => table(found),
        Block::Advice(text) => format!("**{}**", escape(text)),
        Block::Warning(text) => format!("> **Warning:** {}", escape(text)),
        Block::Paragraph(text) => escape(text),
        Block::Facts(facts) => facts
            .iter()
            .map(|(name, fact)| format!("- {}: {}", escape(name), escape(fact)))
            .join("\n"),
        Block::Listing(lines) => code(&lines.join("\n")),
        Block::Command(command) => code(&command.to_string()),
        Block::Footer(set_up, all) => escape(set_up) + "\n\n" + &code(&all.iter().join("\n")),
        Block::Chart { .. } => return None,
    })
}

fn code(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    let text = text.replace(|c: char| c.is_control() && c != '\n', " ");
    format!("{fence}\n{text}\n{fence}")
}

fn table(table: &Table) -> String {
    let line = |cells: &[String]| {
        let mut cells = cells.iter().map(|cell| escape(cell.trim()));
        format!("| {} |", cells.join(" | "))
    };
    let name = |column: &Column| format!("{} {}", column.group, column.name);
    let header = line(&table.columns.iter().map(name).collect_vec());
    let alignments = format!("| :-- |{}", " --: |".repeat(table.columns.len() - 1));
    let rows = table.rows.iter().map(|row| line(row)).join("\n");
    format!("{}\n\n{header}\n{alignments}\n{rows}", escape(&table.title))
}

fn escape(text: &str) -> String {
    let chars: Vec<char> = text.chars().collect();
    let is_word = |at: usize| chars.get(at).is_some_and(|c| c.is_alphanumeric());
    let escaped = |(at, &c): (usize, &char)| match c {
        // Inside a word an underscore is no emphasis, and a lone tilde strikes nothing out.
        '_' if at > 0 && is_word(at - 1) && is_word(at + 1) => c.to_string(),
        '~' if chars.len() == 1 => c.to_string(),
        '<' => "&lt;".into(),
        '&' => "&amp;".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.to_string(),
    };
    chars.iter().enumerate().map(escaped).collect()
}
