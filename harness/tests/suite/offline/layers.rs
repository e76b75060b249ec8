//! The crate's top-level modules against the module map in docs/architecture.md.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

use crate::support::{files_under, repository};

/// What one top-level module's source mentions, tests and macros included.
#[derive(Default)]
struct Mentions {
    /// The first name of each path that starts at the crate's root.
    modules: BTreeSet<String>,
    identifiers: BTreeSet<String>,
}

impl Mentions {
    /// `depth` is how many times `super` leads from this code to the crate's root.
    fn scan(&mut self, code: TokenStream, depth: usize) {
        let is_separator =
            |token: &TokenTree| matches!(token, TokenTree::Punct(p) if p.as_char() == ':');
        let tokens: Vec<TokenTree> = code
            .into_iter()
            .filter(|token| !is_separator(token))
            .collect();
        let is_word =
            |at: usize, word: &str| matches!(&tokens[at], TokenTree::Ident(found) if found == word);
        for (at, token) in tokens.iter().enumerate() {
            let supers = (0..at)
                .rev()
                .take_while(|&before| is_word(before, "super"))
                .count();
            let starts_at_root = supers == depth || (at > 0 && is_word(at - 1, "crate"));
            match token {
                TokenTree::Ident(name) => {
                    self.identifiers.insert(name.to_string());
                    if starts_at_root {
                        self.modules.insert(name.to_string());
                    }
                }
                TokenTree::Group(group) if starts_at_root => self.add_list(group.stream()),
                TokenTree::Group(group) => {
                    let is_inline_module = at > 1 && is_word(at - 2, "mod");
                    self.scan(group.stream(), depth + usize::from(is_inline_module));
                }
                _ => {}
            }
        }
    }

    /// The inside of `crate::{a, b::C}`.
    fn add_list(&mut self, list: TokenStream) {
        let tokens: Vec<String> = list.into_iter().map(|token| token.to_string()).collect();
        for path in tokens.split(|token| token == ",") {
            self.modules.extend(path.first().cloned());
        }
    }
}

fn mentions_by_module() -> BTreeMap<String, Mentions> {
    mentions_in(|_| true)
}

/// Of the files whose paths, from the source's top, pass `counts`.
fn mentions_in(counts: impl Fn(&Path) -> bool) -> BTreeMap<String, Mentions> {
    let source = repository().join("harness/src");
    let mut all = BTreeMap::<String, Mentions>::new();
    for file in files_under(&source, ".rs") {
        let path = file.strip_prefix(&source).unwrap().with_extension("");
        let path = if path.ends_with("mod") {
            path.parent().unwrap()
        } else {
            &path
        };
        if path == Path::new("lib") || path == Path::new("main") || !counts(path) {
            continue;
        }
        let module = path.iter().next().unwrap().to_str().unwrap().to_string();
        let code = std::fs::read_to_string(&file).unwrap().parse().unwrap();
        all.entry(module)
            .or_default()
            .scan(code, path.iter().count());
    }
    all
}

/// The modules in the first column of the map, from the top down.
fn module_map() -> Vec<String> {
    let page = std::fs::read_to_string(repository().join("docs/architecture.md")).unwrap();
    let (_, section) = page.split_once("## Module map").unwrap();
    let rows = section.lines().take_while(|line| !line.starts_with("## "));
    let names = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
    names.map(String::from).collect()
}

#[test]
fn a_module_imports_only_those_below_it_in_the_map() {
    let map = module_map();
    let all = mentions_by_module();
    assert_eq!(BTreeSet::from_iter(&map), BTreeSet::from_iter(all.keys()));
    for (position, module) in map.iter().enumerate() {
        for above in &map[..position] {
            assert!(
                !all[module].modules.contains(above),
                "{module} imports {above}"
            );
        }
    }
}

/// The report's tests make records up, so they are left out.
#[test]
fn a_report_reaches_rounds_and_statistics_only_through_findings() {
    let report = &mentions_in(|path| !path.starts_with("report/tests"))["report"];
    assert!(report.modules.contains("analysis"));
    for below in ["record", "stats"] {
        assert!(!report.modules.contains(below), "report imports {below}");
    }
    // Nor does `analysis` hand on a type that holds them.
    let handed_on = &mentions_in(|path| path == Path::new("analysis"))["analysis"];
    for raw in [
        "Record",
        "ArmResult",
        "Round",
        "Sample",
        "Histogram",
        "Series",
        "Summary",
        "Batches",
        "Measured",
    ] {
        assert!(
            !handed_on.identifiers.contains(raw),
            "analysis exports {raw}"
        );
        assert!(!report.identifiers.contains(raw), "report uses {raw}");
    }
}

#[test]
fn only_the_command_line_knows_clap() {
    for (module, mentions) in mentions_by_module() {
        assert_eq!(
            mentions.identifiers.contains("clap"),
            module == "cli",
            "{module}"
        );
    }
}

#[test]
fn the_scan_finds_an_import_however_it_is_written() {
    let code = "use crate::a::B; use crate::{b, c::{self, D}}; use super::super::d; use super::own;
        fn f() { format!(\"{}\", crate::e::f()); } mod tests { use super::super::super::g; }";
    let mut mentions = Mentions::default();
    mentions.scan(code.parse().unwrap(), 2);
    assert_eq!(
        Vec::from_iter(mentions.modules),
        ["a", "b", "c", "d", "e", "g"]
    );
}
