//! GitHub-flavoured Markdown.

use itertools::Itertools;

use crate::layout::document::{Block, Document, Table};

pub fn render(document: &Document) -> String {
    document
        .blocks
        .iter()
        .filter_map(block)
        .collect::<Vec<_>>()
        .join("\n\n")
        + "\n"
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
            .collect::<Vec<_>>()
            .join("\n"),
        Block::Listing(lines) => code(&lines.join("\n")),
        Block::Command(command) => code(&command.to_string()),
        Block::Colophon { set_up, commands } => {
            format!(
                "{}\n\n{}",
                escape(set_up),
                code(&commands.iter().join("\n"))
            )
        }
        Block::Chart { .. } => return None,
    })
}

fn code(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!(
        "{fence}\n{}\n{fence}",
        text.replace(|c: char| c.is_control() && c != '\n', " ")
    )
}

fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let header = table.columns.iter().map(|column| match &column.group {
        Some(group) => escape(&format!("{group} {}", column.name)),
        None => escape(column.name.trim()),
    });
    let mut alignments = vec!["--:".to_string(); table.columns.len()];
    alignments[0] = ":--".into();
    let mut lines = vec![
        escape(&table.title),
        String::new(),
        line(header.collect()),
        line(alignments),
    ];
    for row in &table.rows {
        lines.push(line(
            row.cells.iter().map(|cell| escape(cell.trim())).collect(),
        ));
    }
    lines.join("\n")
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
