//! One page that needs nothing else, and whose policy forbids every request.

use std::mem::discriminant;

use html_escape::encode_text as escape;

use crate::report::document::{Block, Document, Table};

pub fn render(document: &Document, mail_text: &str) -> String {
    let mut body = String::new();

    for blocks in document
        .blocks
        .chunk_by(|_, next| !matches!(next, Block::Heading(_)))
    {
        body += &section(blocks);
    }
    format!(
        include_str!("page.html"),
        title = escape(&document.title),
        style = include_str!("page.css"),
        script = include_str!("page.js"),
        mail = escape(mail_text),
        body = body,
    )
}

/// The recommendation comes first, and neighbouring tables or plots share a grid.
fn section(blocks: &[Block]) -> String {
    let mut blocks: Vec<&Block> = blocks.iter().collect();
    blocks.sort_by_key(|block| !matches!(block, Block::Heading(_) | Block::Advice(_)));
    let mut html = String::from("<section>\n");
    for alike in blocks.chunk_by(|a, b| discriminant(*a) == discriminant(*b)) {
        let content: String = alike.iter().map(|one| block(one) + "\n").collect();
        if matches!(alike[0], Block::Table(_) | Block::Chart { .. }) {
            html += &format!("<div class=\"grid\">\n{content}</div>\n");
        } else {
            html += &content;
        }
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
        Block::Command(command) => format!("<pre class=\"command\">{}</pre>", escape(command)),
        Block::Colophon { set_up, command } => format!(
            "<p>{}</p><pre class=\"command\">{}</pre>",
            escape(set_up),
            escape(command)
        ),
        Block::Chart {
            title,
            svg,
            is_wide,
        } => chart(title, svg, *is_wide),
    }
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

fn table(table: &Table) -> String {
    let mut head = String::new();
    if table.columns.iter().any(|column| column.group.is_some()) {
        head += "<tr>";
        for columns in table.columns.chunk_by(|a, b| a.group == b.group) {
            let name = escape(columns[0].group.as_deref().unwrap_or_default());
            head += &format!(
                "<th class=\"group\" colspan=\"{}\">{name}</th>",
                columns.len()
            );
        }
        head += "</tr>";
    }
    head += "<tr>";
    for column in &table.columns {
        head += &format!("<th>{}</th>", escape(&column.name));
    }
    head += "</tr>";

    let mut body = String::new();
    for row in &table.rows {
        body += if row.is_margins {
            "<tr class=\"interval\">"
        } else {
            "<tr>"
        };
        for cell in &row.cells {
            body += &format!("<td>{}</td>", escape(cell.trim()));
        }
        body += "</tr>";
    }
    let title = escape(&table.title);
    format!(
        "<figure><figcaption>{title}</figcaption><div class=\"scroll\"><table>\
         <thead>{head}</thead><tbody>{body}</tbody></table></div></figure>"
    )
}
