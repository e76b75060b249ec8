//! The modules inside one folder of `harness/src` must not import each other in a circle.
//!
//! A name that `mod.rs` imports counts as the module that defines it. An item that `mod.rs` itself
//! defines is common ground for its children, and a method call is no import.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::iter::Peekable;

use proc_macro2::{Delimiter, TokenStream, TokenTree, token_stream};

use crate::support::{files_under, repository};

/// The top-level modules that are checked, each with every folder inside it.
const CHECKED: &[&str] = &[
    "analysis", "bytecode", "check", "cli", "deploy", "engine", "host", "lab", "machine", "plan",
    "probe", "program", "record", "report", "stats", "sys", "testbed",
];

/// From the crate's root.
type Path = Vec<String>;
type Tokens = Peekable<token_stream::IntoIter>;
type Graph = BTreeMap<Path, BTreeSet<Path>>;

/// A path in the source.
struct Mention {
    /// The module in which it is written.
    within: Path,
    path: Path,
    /// The name that a `use` gives it there.
    imported_as: Option<String>,
}

#[derive(Default)]
struct Sources {
    /// Those that have a file.
    modules: BTreeSet<Path>,
    mentions: Vec<Mention>,
}

fn take(tokens: &mut Tokens, text: &str) -> bool {
    let is_it =
        |token: &TokenTree| !matches!(token, TokenTree::Group(_)) && token.to_string() == text;
    tokens.next_if(is_it).is_some()
}

fn take_group(tokens: &mut Tokens, delimiter: Delimiter) -> Option<Tokens> {
    let is_it = |token: &_| matches!(token, TokenTree::Group(g) if g.delimiter() == delimiter);
    match tokens.next_if(is_it)? {
        TokenTree::Group(group) => Some(group.stream().into_iter().peekable()),
        _ => None,
    }
}

/// Reads a path, or a tree of them as in `a::{b, c as d}`, that goes on from `path`. Returns each
/// with the name that a `use` would give it. A glob is the path of its module.
fn read_paths(tokens: &mut Tokens, mut path: Path) -> Vec<(Path, Option<String>)> {
    loop {
        if let Some(mut list) = take_group(tokens, Delimiter::Brace) {
            let mut paths = Vec::new();
            while list.peek().is_some() {
                paths.extend(read_paths(&mut list, path.clone()));
                list.next();
            }
            return paths;
        }
        let Some(name) = tokens.next_if(|token| matches!(token, TokenTree::Ident(_))) else {
            take(tokens, "*");
            return vec![(path, None)];
        };
        match name.to_string().as_str() {
            "crate" => path.clear(),
            "super" => drop(path.pop()),
            "self" => {}
            name => path.push(name.into()),
        }
        if take(tokens, "as") {
            return vec![(path, tokens.next().map(|name| name.to_string()))];
        }
        if !(take(tokens, ":") && take(tokens, ":")) {
            let name = path.last().cloned();
            return vec![(path, name)];
        }
    }
}

impl Sources {
    /// `file` is relative to `harness/src`.
    fn add(&mut self, file: &str, code: &str) {
        let module = file.trim_end_matches(".rs").trim_end_matches("/mod");
        let module: Path = module.split('/').map(String::from).collect();
        let code: TokenStream = code.parse().unwrap();
        self.scan(code.into_iter().peekable(), &module);
        self.modules.insert(module);
    }

    fn scan(&mut self, mut tokens: Tokens, within: &Path) {
        loop {
            let is_use = take(&mut tokens, "use");
            let starts_path = matches!(
                tokens.peek(),
                Some(TokenTree::Ident(name)) if name == "crate" || name == "super"
            );
            if is_use || starts_path {
                for (path, name) in read_paths(&mut tokens, within.clone()) {
                    self.mentions.push(Mention {
                        within: within.clone(),
                        path,
                        imported_as: name.filter(|_| is_use),
                    });
                }
                continue;
            }
            match tokens.next() {
                // `pub(super)` imports nothing.
                Some(TokenTree::Ident(word)) if word == "pub" => {
                    take_group(&mut tokens, Delimiter::Parenthesis);
                }
                Some(TokenTree::Ident(word)) if word == "mod" => {
                    let mut inner = within.clone();
                    inner.extend(tokens.next().map(|name| name.to_string()));
                    if let Some(body) = take_group(&mut tokens, Delimiter::Brace) {
                        self.scan(body, &inner);
                    }
                }
                Some(TokenTree::Group(group)) => {
                    self.scan(group.stream().into_iter().peekable(), within);
                }
                Some(_) => {}
                None => return,
            }
        }
    }

    /// Adds what a path imports from beside the module in which it is written, or from beside
    /// one of that module's ancestors.
    fn add_import(&self, graph: &mut Graph, within: &Path, path: &Path) {
        let shared = within.iter().zip(path).take_while(|(a, b)| a == b).count();
        // The top level is for `layers`, and a parent may import its children.
        if shared == 0 || shared == within.len() {
            return;
        }
        let folder = &within[..shared];
        let imports = graph.entry(within[..=shared].into()).or_default();
        if shared == path.len() {
            // Through `use super::*`, any sibling may be in use.
            let is_sibling = |other: &&Path| {
                other.len() == shared + 1 && other.starts_with(folder) && !within.starts_with(other)
            };
            imports.extend(self.modules.iter().filter(is_sibling).cloned());
        } else if self.modules.contains(&path[..=shared]) {
            imports.insert(path[..=shared].into());
        } else if let Some(origin) = self.mentions.iter().find(|mention| {
            mention.within == folder
                && mention.imported_as.as_ref() == Some(&path[shared])
                && mention.path != path[..=shared]
        }) {
            self.add_import(graph, within, &origin.path);
        }
    }

    /// The shortest circle through each module that is in one, as `folder: a -> b -> a`.
    fn circles(&self) -> BTreeSet<String> {
        let mut graph = Graph::new();
        for mention in &self.mentions {
            self.add_import(&mut graph, &mention.within, &mention.path);
        }
        let describe = |mut circle: Vec<&Path>| {
            let first = (0..circle.len()).min_by_key(|&at| circle[at]).unwrap();
            circle.rotate_left(first);
            circle.push(circle[0]);
            let depth = circle[0].len() - 1;
            let names: Vec<&str> = circle.iter().map(|module| &*module[depth]).collect();
            format!("{}: {}", circle[0][..depth].join("/"), names.join(" -> "))
        };
        let circles = graph.keys().filter_map(|start| way_back(&graph, start));
        circles.map(describe).collect()
    }
}

/// The fewest imports that lead from a module back to it.
fn way_back<'a>(graph: &'a Graph, start: &'a Path) -> Option<Vec<&'a Path>> {
    let mut seen = BTreeSet::new();
    let mut ways = VecDeque::from([vec![start]]);
    while let Some(way) = ways.pop_front() {
        for next in graph.get(*way.last()?).into_iter().flatten() {
            if next == start {
                return Some(way);
            }
            if seen.insert(next) {
                ways.push_back([&way[..], &[next]].concat());
            }
        }
    }
    None
}

#[test]
fn siblings_dont_import_each_other_in_a_circle() {
    let top = repository().join("harness/src");
    let mut sources = Sources::default();
    for module in CHECKED {
        for file in files_under(&top.join(module), ".rs") {
            let name = file.strip_prefix(&top).unwrap().to_str().unwrap();
            sources.add(name, &std::fs::read_to_string(&file).unwrap());
        }
    }
    let circles = Vec::from_iter(sources.circles());
    assert!(circles.is_empty(), "circles:\n{}", circles.join("\n"));
}

#[test]
fn a_circle_is_found_however_its_imports_are_written() {
    let circles_with = |code: &str| {
        let mut sources = Sources::default();
        sources.add("top/mod.rs", "pub use a::{A, B as C}; pub struct Own;");
        sources.add("top/a.rs", "use super::b::B;");
        sources.add("top/b/mod.rs", "");
        sources.add("top/b/inner.rs", code);
        Vec::from_iter(sources.circles())
    };
    for code in [
        "use super::super::a::A;",
        "use crate::top::{Own, a::{self, A}};",
        "use crate::{other, top::A};",
        "use crate::top::C;",
        "use super::super::*;",
        "fn f() { format!(\"{}\", crate::top::a::f::<u8>()); }",
        "mod tests { use super::super::super::A; }",
    ] {
        assert_eq!(circles_with(code), ["top: a -> b -> a"], "{code}");
    }
    for code in [
        "use crate::top::Own;",
        "use super::a;",
        "use crate::other::a;",
        "pub(in crate::top) fn a() {}",
        "mod tests { use super::*; }",
    ] {
        assert!(circles_with(code).is_empty(), "{code}");
    }
}
