//! Finds the names that a source file uses. It reads tokens, so comments and strings do not count, but macro bodies do.

use std::collections::BTreeMap;
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// A word or a path, with `crate`, `self` and `super` resolved to a path that begins with `crate`.
pub type Name = Vec<String>;

#[derive(Default)]
pub struct Source {
    pub names: Vec<Name>,
    /// The submodules that the file declares and that have files of their own.
    pub children: Vec<Name>,
}

/// Parses each module of a crate that has its own file. `root` is the crate's root file, relative to the repository.
pub fn read_crate(root: &str) -> BTreeMap<Name, Source> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
    let (mut modules, mut unread) = (BTreeMap::new(), vec![vec!["crate".to_owned()]]);
    while let Some(module) = unread.pop() {
        let path = root.with_file_name(module[1..].join("/"));
        let file = [path.join("mod.rs"), path.with_extension("rs")].into_iter().find(|file| file.is_file());
        let file =
            if module.len() == 1 { root.clone() } else { file.unwrap_or_else(|| panic!("{module:?} has no file")) };
        let source = Source::parse(&module, &std::fs::read_to_string(file).unwrap());
        unread.extend(source.children.clone());
        modules.insert(module, source);
    }
    modules
}

impl Source {
    /// Parses the source of `module`, except for items that are marked `#[cfg(test)]`.
    pub fn parse(module: &[String], text: &str) -> Self {
        let mut source = Self::default();
        source.scan(module, text.parse().expect("the source is made of Rust's tokens"), &[]);
        source
    }

    /// Collects the names in `tokens`. Inside the braces of an import, `prefix` is the path before them.
    fn scan(&mut self, module: &[String], tokens: TokenStream, prefix: &[String]) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = tokens.as_slice();
        while let [first, after @ ..] = rest {
            rest = match (first, after) {
                (_, [TokenTree::Group(attribute), item @ ..])
                    if is(first, "#") && attribute.to_string().replace(' ', "") == "[cfg(test)]" =>
                {
                    let ends_item = |token| is(token, ";") || braced(token).is_some();
                    &item[item.iter().position(ends_item).map_or(item.len(), |end| end + 1)..]
                }
                (_, [TokenTree::Ident(name), body, after @ ..]) if is(first, "mod") => {
                    let child = [module, &[name.to_string()]].concat();
                    match braced(body) {
                        Some(body) => self.scan(&child, body, &[]),
                        None => self.children.push(child),
                    }
                    after
                }
                (TokenTree::Ident(_), _) => self.scan_path(module, rest, prefix.to_vec()),
                (_, _) if is(first, "*") => self.scan_path(module, rest, prefix.to_vec()),
                (TokenTree::Group(group), _) => {
                    self.scan(module, group.stream(), prefix);
                    after
                }
                _ => after,
            };
        }
    }

    /// Collects the path at the start of `tokens`, and returns the tokens after it.
    fn scan_path<'a>(&mut self, module: &[String], mut tokens: &'a [TokenTree], mut path: Name) -> &'a [TokenTree] {
        loop {
            if let Some(branches) = braced(&tokens[0]) {
                self.scan(module, branches, &path);
                return &tokens[1..];
            }
            path.push(tokens[0].to_string());
            match &tokens[1..] {
                [first, second, next, ..] if is(first, ":") && is(second, ":") && !is(next, "<") => {
                    tokens = &tokens[3..];
                }
                after => {
                    self.names.push(resolve(module, path));
                    return after;
                }
            }
        }
    }
}

fn is(token: &TokenTree, text: &str) -> bool {
    matches!(token, TokenTree::Ident(_) | TokenTree::Punct(_)) && token.to_string() == text
}

fn braced(token: &TokenTree) -> Option<TokenStream> {
    match token {
        TokenTree::Group(group) if group.delimiter() == Delimiter::Brace => Some(group.stream()),
        _ => None,
    }
}

fn resolve(module: &[String], path: Name) -> Name {
    let mut resolved = if matches!(path[0].as_str(), "self" | "super") { module.to_vec() } else { Vec::new() };
    for segment in path {
        match segment.as_str() {
            "self" => {}
            "super" => drop(resolved.pop()),
            _ => resolved.push(segment),
        }
    }
    resolved
}
