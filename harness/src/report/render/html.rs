//! One page that needs nothing else, and whose policy forbids every request.

use html_escape::encode_text as escape;

use crate::report::document::{Block, Document, Table};

pub fn render(document: &Document, mail_text: &str) -> String {
    let mut body = String::new();
    // In each section the recommendation comes first, and the plots share a grid.
    for section in document.blocks.chunk_by(|_, next| !matches!(next, Block::Heading(_))) {
        let mut section: Vec<&Block> = section.iter().collect();
        section.sort_by_key(|block| !matches!(block, Block::Heading(_) | Block::Advice(_)));
        body += "<section>\n";
        for run in section.chunk_by(|a, b| {
            matches!(
                (a, b),
                (Block::Table(_), Block::Table(_)) | (Block::Chart { .. }, Block::Chart { .. })
            )
        }) {
            let blocks: String = run.iter().map(|found| block(found) + "\n").collect();
            let is_grid = matches!(run[0], Block::Table(_) | Block::Chart { .. });
            body +=
                &if is_grid { format!("<div class=\"grid\">\n{blocks}</div>\n") } else { blocks };
        }
        body += "</section>\n";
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
        Block::Chart { title, svg, is_wide } => format!(
            "<figure{}><figcaption>{} <button class=\"save\">Save SVG</button></figcaption><div class=\"scroll\">{}</div></figure>",
            if *is_wide { " class=\"wide\"" } else { "" },
            escape(title),
            &svg[svg.find("<svg").unwrap_or(0)..]
        ),
    }
}

fn table(table: &Table) -> String {
    let mut head = String::new();
    if table.columns.iter().any(|(group, _)| !group.is_empty()) {
        let groups = table.columns.chunk_by(|a, b| a.0 == b.0);
        let cells = groups.map(|same| {
            format!("<th class=\"group\" colspan=\"{}\">{}</th>", same.len(), escape(&same[0].0))
        });
        head = format!("<tr>{}</tr>", cells.collect::<String>());
    }
    head += &format!(
        "<tr>{}</tr>",
        table
            .columns
            .iter()
            .map(|(_, name)| format!("<th>{}</th>", escape(name)))
            .collect::<String>()
    );
    let row = |row: &Vec<String>| {
        let class = if row[0].starts_with(' ') { " class=\"interval\"" } else { "" };
        format!(
            "<tr{class}>{}</tr>",
            row.iter().map(|cell| format!("<td>{}</td>", escape(cell.trim()))).collect::<String>()
        )
    };
    let (title, rows) = (escape(&table.title), table.rows.iter().map(row).collect::<String>());
    format!(
        "<figure><figcaption>{title}</figcaption><div class=\"scroll\"><table><thead>{head}</thead><tbody>{rows}</tbody></table></div></figure>"
    )
}
