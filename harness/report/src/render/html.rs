//! One page that needs nothing else, and whose policy forbids every request.

use std::mem::discriminant;

use html_escape::encode_text as escape;
use itertools::Itertools;

use super::text;
use crate::document::{Block, Column, Document, MARGIN_ROW, Table};

pub fn render(document: &Document) -> String {
    let [mut lead, mut contents, mut folded, mut shortcut] = [const { String::new() }; 4];
    let is_in_section = |_: &Block, next: &Block| !matches!(next, Block::Heading(_));
    let sections = document.blocks.chunk_by(is_in_section);
    for (number, blocks) in sections.enumerate() {
        let [Block::Heading(heading), rest @ ..] = blocks else {
            lead = section(blocks);
            continue;
        };
        let is_featured = document.featured == Some(heading);
        let heading = escape(heading);
        let link = format!("<a href=\"#part-{number}\">{heading}</a>");
        if is_featured {
            shortcut = format!("<nav>{link}</nav>");
        }
        // A page always shows some table without a click.
        let is_open = is_featured || folded.is_empty() && !lead.contains("<table");
        let open = if is_open { " open" } else { "" };
        contents += &format!("<li>{link}</li>\n");
        folded += &format!(
            "<details id=\"part-{number}\"{open}><summary>{heading}</summary>\n{}</details>\n",
            section(rest)
        );
    }
    format!(
        include_str!("page.html"),
        title = escape(&document.title),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        mail = escape(&text::render(document.mail.as_deref().unwrap_or(document))),
        shortcut = shortcut,
        lead = lead,
        contents = contents,
        folded = folded,
    )
}

/// Neighbouring tables or plots share a grid.
fn section(blocks: &[Block]) -> String {
    let mut html = String::from("<section>\n");
    for alike in blocks.chunk_by(|a, b| discriminant(a) == discriminant(b)) {
        let content: String = alike.iter().map(|one| block(one) + "\n").collect();
        html += &match alike[0] {
            Block::Table(_) => format!("<div class=\"tables\">\n{content}</div>\n"),
            Block::Chart { .. } => format!("<div class=\"plots\">\n{content}</div>\n"),
            _ => content,
        };
    }
    html + "</section>\n"
}

fn block(block: &Block) -> String {
    match block {
        Block::Heading(text) => format!("<h2>{}</h2>", escape(text)),
        Block::Table(found) => table(found),
        Block::Advice(text) => format!("<p class=\"advice\">{}</p>", escape(text)),
        Block::Warning(text) => {
            format!("<p class=\"warning\"><b>Warning:</b> {}</p>", escape(text))
        }
        Block::Paragraph(text) => format!("<p>{}</p>", escape(text)),
        Block::Facts(facts) => {
            let items = facts
                .iter()
                .map(|(name, fact)| format!("<dt>{}</dt><dd>{}</dd>", escape(name), escape(fact)));
            format!("<dl>{}</dl>", items.collect::<String>())
        }
        Block::Listing(lines) => format!("<pre>{}</pre>", escape(&lines.join("\n"))),
        Block::Command(command) => commands(&command.to_string()),
        Block::Footer(set_up, all) => {
            format!("<p>{}</p>", escape(set_up)) + &commands(&all.iter().join("\n"))
        }
        Block::Chart {
            title,
            svg,
            is_wide,
        } => chart(title, svg, *is_wide),
    }
}

fn commands(lines: &str) -> String {
    format!("<pre class=\"command\">{}</pre>", escape(lines))
}

fn chart(title: &str, svg: &str, is_wide: bool) -> String {
    let class = if is_wide { " class=\"wide\"" } else { "" };
    let title = escape(title);
    // An XML prologue has no place inside a page.
    let svg = &svg[svg.find("<svg").unwrap_or(0)..];
    format!(
        "<figure{class}><figcaption>{title} <button class=\"save\">Save SVG</button></figcaption>\
         <div class=\"scroll\">{svg}</div></figure>"
    )
}

/// On a narrow screen each row wraps by itself, so its cells are told their columns' widths in letters.
fn widths(table: &Table) -> Vec<usize> {
    let width = |(index, column): (usize, &Column)| {
        let group = column.group.split(' ');
        let cells = table.rows.iter().map(|row| row[index].trim());
        let texts = group.chain(column.name.split(' ')).chain(cells);
        texts.map(str::len).max().unwrap_or(0)
    };
    table.columns.iter().enumerate().map(width).collect()
}

fn table(table: &Table) -> String {
    let widths = widths(table);
    let mut head = String::new();
    if table.columns.iter().any(|column| !column.group.is_empty()) {
        head += "<tr class=\"groups\">";
        for columns in table.columns.chunk_by(|a, b| a.group == b.group) {
            let name = escape(&columns[0].group);
            let span = columns.len();
            head += &format!("<th class=\"group\" colspan=\"{span}\">{name}</th>");
        }
        head += "</tr>";
    }
    head += "<tr>";
    for (column, width) in table.columns.iter().zip(&widths) {
        // A narrow screen has no row of groups.
        let (group, name) = (escape(&column.group), escape(&column.name));
        head += &format!("<th style=\"--letters:{width}\"><small>{group}</small>{name}</th>");
    }
    head += "</tr>";

    let mut body = String::new();
    for row in &table.rows {
        body += match row[0].as_str() {
            MARGIN_ROW => "<tr class=\"interval\">",
            _ => "<tr>",
        };
        for (cell, width) in row.iter().zip(&widths) {
            let cell = escape(cell.trim());
            body += &format!("<td style=\"--letters:{width}\">{cell}</td>");
        }
        body += "</tr>";
    }
    let title = escape(&table.title);
    format!(
        "<figure><figcaption>{title}</figcaption><div class=\"scroll\"><table>\
         <thead>{head}</thead><tbody>{body}</tbody></table></div></figure>"
    )
}
