//! Text that survives mail and `git am`: ASCII, at most 72 columns but for a command's long
//! word, indented so that no line starts with `---` or `#`, and without the trailing spaces and runs
//! of blank lines that git strips.

use std::ops::Range;

use itertools::Itertools;

use crate::document::{Block, Column, Document, MARGIN, Priority, Table};
use hookbench_base::shell::ShellCommand;

const INDENT: &str = "  ";
const WIDTH: usize = 72 - INDENT.len();
const GAP: usize = 2;
/// A longer name gets lines of its own, above its figures, unless those leave room for it.
const MAX_ROW_NAME: usize = 28;
/// A longer name pushes its own fact to the right, and not the others.
const MAX_FACT_NAME: usize = 18;

pub fn render(document: &Document) -> String {
    // Warnings follow one another without a blank line.
    let are_warnings =
        |a: &Block, b: &Block| matches!((a, b), (Block::Warning(_), Block::Warning(_)));
    let mut all = Vec::new();
    for blocks in document.blocks.chunk_by(are_warnings) {
        match blocks {
            [block] => all.extend(paragraphs(block)),
            _ => all.push(blocks.iter().flat_map(paragraphs).concat()),
        }
    }
    all.retain(|lines| !lines.is_empty());
    all.iter().map(|lines| indented(lines)).join("\n")
}

fn indented(lines: &[String]) -> String {
    let lines = lines.iter().map(|line| line.trim_end());
    let lines = lines.filter(|line| !line.is_empty());
    lines.flat_map(|line| [INDENT, line, "\n"]).collect()
}

/// Each paragraph is a list of lines.
fn paragraphs(block: &Block) -> Vec<Vec<String>> {
    let lines = match block {
        Block::Table(table) => return laid_out(table),
        Block::Heading(text) => underlined(text),
        Block::Advice(text) | Block::Paragraph(text) => wrap(text, "", ""),
        Block::Warning(text) => wrap(text, "Warning: ", "  "),
        Block::Facts(facts) => aligned(facts),
        Block::Listing(lines) => lines.iter().map(|line| wrap(line, "", "    ")).concat(),
        Block::Command(command) => continued(command),
        Block::Footer(set_up, commands) => {
            let commands = commands.iter().flat_map(continued);
            wrap(set_up, "", "").into_iter().chain(commands).collect()
        }
        Block::Chart { .. } => Vec::new(),
    };
    vec![lines]
}

fn underlined(text: &str) -> Vec<String> {
    let mut lines = wrap(text, "", "");
    let width = lines.iter().map(String::len).max().unwrap_or(0);
    lines.push("=".repeat(width));
    lines
}

fn aligned(facts: &[(String, String)]) -> Vec<String> {
    const SEPARATOR: &str = ": ";
    let longest = facts.iter().map(|(name, _)| ascii(name).len()).max();
    let width = longest.unwrap_or(0).min(MAX_FACT_NAME) + SEPARATOR.len();
    let hanging = " ".repeat(width);
    let mut lines = Vec::new();
    for (name, fact) in facts {
        let name = ascii(name) + SEPARATOR;
        if name.len() <= width {
            lines.extend(wrap(fact, &format!("{name:width$}"), &hanging));
        } else {
            lines.extend(wrap(&(name + fact), "", &hanging));
        }
    }
    lines
}

/// With a backslash at the end of each line but the last. A word that is too long for a line overruns it.
fn continued(command: &ShellCommand) -> Vec<String> {
    const BACKSLASH: &str = " \\";
    let is_long = command.to_string().len() + "$ ".len() > WIDTH;
    let mut lines = Vec::new();
    let mut line = "$".to_string();
    for (index, word) in command.words().iter().enumerate() {
        let is_full = line.len() + 1 + word.len() + BACKSLASH.len() > WIDTH;
        if is_long && index > 0 && is_full {
            lines.push(line + BACKSLASH);
            line = "   ".into();
        }
        line = line + " " + word;
    }
    lines.push(line);
    lines
}

fn ascii(text: &str) -> String {
    let shown = |c: char| match c {
        ' '..='~' | '\n' => c.to_string(),
        '\t' => " ".into(),
        _ => c.escape_unicode().to_string(),
    };
    text.chars().map(shown).collect()
}

fn one_line(text: &str) -> String {
    ascii(text).replace('\n', " ")
}

fn wrap(text: &str, first: &str, rest: &str) -> Vec<String> {
    // A line doesn't break between a figure and its margin. `ascii` has left no such character.
    const UNBREAKABLE: &str = "\u{a0}";
    let text = ascii(text).replace(" +/- ", &format!("{UNBREAKABLE}+/-{UNBREAKABLE}"));
    let options = textwrap::Options::new(WIDTH)
        .subsequent_indent(rest)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation)
        .wrap_algorithm(textwrap::WrapAlgorithm::FirstFit);
    let lines = textwrap::wrap(&text, options.initial_indent(first)).into_iter();
    lines.map(|line| line.replace(UNBREAKABLE, " ")).collect()
}

fn laid_out(table: &Table) -> Vec<Vec<String>> {
    let mut table = table.clone();
    for priority in [Priority::Low, Priority::Medium] {
        if !TextTable::new(&table).fits() {
            table.remove_columns(|table, column| table.columns[column].priority == priority);
        }
    }
    TextTable::new(&table).parts()
}

struct TextTable<'a> {
    table: &'a Table,
    /// The header, and then each row, in ASCII.
    rows: Vec<Vec<String>>,
    name_width: usize,
    /// Of each column, with the gap in front of it.
    widths: Vec<usize>,
}

impl<'a> TextTable<'a> {
    fn new(table: &'a Table) -> Self {
        let header = table.columns.iter().map(|column| one_line(&column.name));
        let mut rows: Vec<Vec<String>> = vec![header.collect()];
        for row in &table.rows {
            rows.push(row.iter().map(|cell| one_line(cell)).collect());
        }
        let lengths = |column: usize| rows.iter().map(move |row| row[column].len());
        let widest = |column| lengths(column).max().unwrap_or(0) + GAP;
        let mut widths: Vec<usize> = (0..table.columns.len()).map(widest).collect();
        // A group's first column makes room for the group's name.
        let mut first = 0;
        for group in table.columns.chunk_by(|a, b| a.group == b.group) {
            let name = one_line(&group[0].group).len() + GAP;
            widths[first] += name.saturating_sub(widths[first..][..group.len()].iter().sum());
            first += group.len();
        }
        let room = WIDTH.saturating_sub(widths[1..].iter().sum());
        let fitting = lengths(0).filter(|&length| length <= MAX_ROW_NAME.max(room));
        let name_width = fitting.max().unwrap_or(0);
        for width in &mut widths {
            *width = (*width).min(WIDTH - name_width);
        }
        Self {
            table,
            rows,
            name_width,
            widths,
        }
    }

    fn fits(&self) -> bool {
        let names = self.rows.iter().map(|row| row[0].len());
        names.max().unwrap_or(0) + self.widths[1..].iter().sum::<usize>() <= WIDTH
    }

    /// A table that is too wide goes on below, with its row names repeated.
    fn parts(&self) -> Vec<Vec<String>> {
        let mut parts = Vec::new();
        let mut lines = wrap(&self.table.title, "", "");
        let mut first = 1;
        loop {
            let end = self.end_of_part(first);
            lines.extend(self.part(first..end));
            parts.push(std::mem::take(&mut lines));
            first = end;
            if first >= self.widths.len() {
                return parts;
            }
        }
    }

    /// A figure stays with its margin, and a group together, where that leaves any column.
    fn end_of_part(&self, first: usize) -> usize {
        let room = WIDTH - self.name_width;
        let fits = |end: &usize| self.widths[first..*end].iter().sum::<usize>() <= room;
        let ends = Vec::from_iter((first + 1..=self.widths.len()).take_while(fits));
        let is_clean_cut = |end: &usize| match &self.table.columns[end - 1..] {
            [last, next, ..] => {
                next.name != MARGIN && (next.group.is_empty() || next.group != last.group)
            }
            _ => true,
        };
        let best = ends.into_iter().rev().find_or_first(is_clean_cut);
        best.unwrap_or(first)
    }

    fn part(&self, columns: Range<usize>) -> Vec<String> {
        let name_width = self.name_width;
        let widths = &self.widths[columns.clone()];
        let groups = group_line(&self.table.columns[columns.clone()], widths);
        let mut lines = vec![" ".repeat(name_width) + &groups];
        for row in &self.rows {
            let mut name = row[0].as_str();
            if name.len() > name_width {
                lines.extend(wrap(name, "", ""));
                name = "";
            }
            let mut line = format!("{name:name_width$}");
            for (cell, &width) in row[columns.clone()].iter().zip(widths) {
                line += &format!("{:>width$}", shortened(cell, width - GAP));
            }
            lines.push(line);
        }
        lines
    }
}

fn shortened(cell: &str, width: usize) -> String {
    if cell.len() <= width {
        cell.into()
    } else {
        format!("{}...", &cell[..width - 3])
    }
}

/// Each group's name, with dots across its columns.
fn group_line(columns: &[Column], widths: &[usize]) -> String {
    let mut widths = widths.iter();
    let mut line = String::new();
    for columns in columns.chunk_by(|a, b| a.group == b.group) {
        let width = widths.by_ref().take(columns.len()).sum::<usize>() - GAP;
        line += &" ".repeat(GAP);
        let name = one_line(&columns[0].group);
        let padded = format!(" {name} ");
        line += &if !name.is_empty() && padded.len() < width {
            format!("{padded:.^width$}")
        } else {
            format!("{name:>width$.width$}")
        };
    }
    line
}
