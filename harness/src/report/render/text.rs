//! Text that survives mail and `git am`: ASCII, at most 72 columns, indented so that no line
//! starts with `---` or `#`, and without the trailing spaces and runs of blank lines that git strips.

use crate::report::document::{Block, Document, Table};

const INDENT: &str = "  ";
const WIDTH: usize = 72 - INDENT.len();
const GAP: usize = 2;
/// A longer name gets lines of its own, above its figures.
const LONGEST_ROW_NAME: usize = 28;

pub fn render(document: &Document) -> String {
    let paragraphs = document.blocks.iter().flat_map(paragraphs).filter(|lines| !lines.is_empty());
    let indented = |lines: Vec<String>| -> String {
        lines
            .iter()
            .map(|line| line.trim_end())
            .filter(|line| !line.is_empty())
            .flat_map(|line| [INDENT, line, "\n"])
            .collect()
    };
    paragraphs.map(indented).collect::<Vec<_>>().join("\n")
}

fn paragraphs(block: &Block) -> Vec<Vec<String>> {
    vec![match block {
        Block::Table(table) => return tables(table),
        Block::Heading(text) => {
            let mut lines = wrap(text, "", "");
            lines.push("=".repeat(lines.iter().map(String::len).max().unwrap_or(0)));
            lines
        }
        Block::Advice(text) | Block::Paragraph(text) => wrap(text, "", ""),
        Block::Warning(text) => wrap(text, "Warning: ", "  "),
        Block::Facts(facts) => {
            let width =
                facts.iter().map(|(name, _)| ascii(name).len()).max().unwrap_or(0).min(18) + 2;
            let fact = |(name, fact): &(String, String)| match ascii(name) + ": " {
                name if name.len() <= width => {
                    wrap(fact, &format!("{name:width$}"), &" ".repeat(width))
                }
                name => wrap(&(name + fact), "", &" ".repeat(width)),
            };
            facts.iter().flat_map(fact).collect()
        }
        Block::Listing(lines) => lines.iter().flat_map(|line| wrap(line, "", "    ")).collect(),
        Block::Command(command) => {
            let options = wrapping(WIDTH - 2, "$ ", "    ");
            textwrap::wrap(&ascii(command).replace('\n', "\\n"), options)
                .join(" \\\n")
                .lines()
                .map(String::from)
                .collect()
        }
        Block::Chart { .. } => Vec::new(),
    }]
}

fn ascii(text: &str) -> String {
    let shown = |c: char| match c {
        ' '..='~' | '\n' => c.to_string(),
        '\t' => " ".into(),
        _ => c.escape_unicode().to_string(),
    };
    text.chars().map(shown).collect()
}

fn wrapping<'a>(width: usize, first: &'a str, rest: &'a str) -> textwrap::Options<'a> {
    textwrap::Options::new(width)
        .initial_indent(first)
        .subsequent_indent(rest)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .wrap_algorithm(textwrap::WrapAlgorithm::FirstFit)
}

fn wrap(text: &str, first: &str, rest: &str) -> Vec<String> {
    let (text, indents) = (ascii(text), [first].into_iter().chain(std::iter::repeat(rest)));
    let lines = text
        .split('\n')
        .zip(indents)
        .flat_map(|(line, first)| textwrap::wrap(line, wrapping(WIDTH, first, rest)));
    lines.map(Into::into).collect()
}

/// A table that is too wide goes on below, with its row names repeated.
fn tables(table: &Table) -> Vec<Vec<String>> {
    let header: Vec<String> = table.columns.iter().map(|(_, name)| name.clone()).collect();
    let cell = |text: &String| ascii(text).replace('\n', " ");
    let rows: Vec<Vec<String>> = [&header]
        .into_iter()
        .chain(&table.rows)
        .map(|row| row.iter().map(cell).collect())
        .collect();
    let widest = |column: usize, limit| {
        rows.iter().map(|row| row[column].len()).filter(|&w| w <= limit).max().unwrap_or(0)
    };
    let name_width = widest(0, LONGEST_ROW_NAME);
    let room = WIDTH - name_width;
    let widths: Vec<usize> =
        (0..header.len()).map(|column| (widest(column, usize::MAX) + GAP).min(room)).collect();

    let (mut parts, mut first) = (Vec::new(), 1);
    while first < widths.len() || parts.is_empty() {
        let fits = |end: &usize| widths[first..*end].iter().sum::<usize>() <= room;
        let last = (first + 1..=widths.len()).take_while(fits).last().unwrap_or(first);
        // A figure stays with its margin, and a group together, where that leaves any column.
        let is_clean_cut = |end: &usize| {
            table.columns.get(*end).is_none_or(|(group, name)| {
                name != "+/-" && (group.is_empty() || *group != table.columns[end - 1].0)
            })
        };
        let end = (first + 1..=last).rev().find(is_clean_cut).unwrap_or(last);
        let mut lines = if first == 1 { wrap(&table.title, "", "") } else { Vec::new() };
        lines.push(
            " ".repeat(name_width) + &group_line(&table.columns[first..end], &widths[first..end]),
        );
        for row in &rows {
            let is_long = row[0].len() > name_width;
            lines.extend(if is_long { wrap(&row[0], "", "") } else { Vec::new() });
            let cells = (first..end)
                .map(|at| format!("{:>1$}", shortened(&row[at], widths[at] - GAP), widths[at]));
            lines.push(format!(
                "{:name_width$}{}",
                if is_long { "" } else { &row[0] },
                cells.collect::<String>()
            ));
        }
        parts.push(lines);
        first = end.max(first + 1);
    }
    parts
}

fn shortened(cell: &str, width: usize) -> String {
    if cell.len() <= width { cell.into() } else { format!("{}...", &cell[..width - 3]) }
}

fn group_line(columns: &[(String, String)], widths: &[usize]) -> String {
    let mut widths = widths.iter();
    let group = |columns: &[(String, String)]| {
        let width = widths.by_ref().take(columns.len()).sum::<usize>() - GAP;
        match &*columns[0].0 {
            "" => " ".repeat(width + GAP),
            name => format!(
                "{:GAP$}{:.^width$.width$}",
                "",
                if name.len() + 2 <= width { format!(" {name} ") } else { name.into() }
            ),
        }
    };
    columns.chunk_by(|a, b| a.0 == b.0).map(group).collect()
}
