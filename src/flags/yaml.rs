//! YAML as etcd reads it: version 1.1 with merge keys, in which the last of two equal keys wins.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use libyaml_safer::{EventData, Parser, ScalarStyle};

use super::spelling::is_access_control_key;

const DEPTH_MAX: usize = 64;
const MERGE_KEY: &str = "<<";

/// A parsed YAML value.
pub enum Node {
    Null,
    Scalar { text: String, is_plain: bool },
    List(Vec<Rc<Node>>),
    Map { entries: BTreeMap<String, Rc<Node>>, has_anchor: bool },
}

struct Loader<'a> {
    parser: Parser<&'a [u8]>,
    anchors: BTreeMap<String, Rc<Node>>,
    /// The line of the last parser event.
    line: u64,
    warnings: &'a mut Vec<String>,
}

/// Parses the first YAML document in `text` that is not empty.
pub fn load(text: &str, warnings: &mut Vec<String>) -> Result<Rc<Node>, String> {
    // The parser needs the last line of a block scalar to end with a newline.
    let text = format!("{text}\n");
    let mut loader = Loader { parser: Parser::new(), anchors: BTreeMap::new(), line: 0, warnings };
    loader.parser.set_input(text.as_bytes());
    loop {
        let document = loader.document()?;
        if !matches!(document.as_deref(), Some(Node::Null)) {
            if document.is_some() && loader.has_more() {
                loader.warnings.push("only the first YAML document has any effect".to_owned());
            }
            return Ok(document.unwrap_or_else(|| Rc::new(Node::Null)));
        }
    }
}

fn keys_of(node: &Node) -> impl Iterator<Item = &String> {
    let entries = if let Node::Map { entries, .. } = node { Some(entries) } else { None };
    entries.into_iter().flat_map(BTreeMap::keys)
}

impl Loader<'_> {
    fn next(&mut self) -> Result<EventData, String> {
        // The parser panics at a comma straight after a tag, as in `[!a, b]`.
        let parsed = catch_unwind(AssertUnwindSafe(|| self.parser.parse()))
            .map_err(|_| format!("line {} is not valid YAML: quote a value that begins with \"!\"", self.line))?;
        let event = parsed.map_err(|error| {
            let line = error.problem_mark().map_or(self.line, |mark| mark.line + 1);
            format!("line {line} is not valid YAML: {}", error.problem())
        })?;
        self.line = event.start_mark.line + 1;
        Ok(event.data)
    }

    fn document(&mut self) -> Result<Option<Rc<Node>>, String> {
        loop {
            match self.next()? {
                EventData::DocumentStart { .. } => return self.node(0),
                EventData::StreamEnd => return Ok(None),
                _ => {}
            }
        }
    }

    fn has_more(&mut self) -> bool {
        let mut documents = std::iter::from_fn(|| self.document().transpose());
        documents.any(|document| !matches!(document.as_deref(), Ok(Node::Null)))
    }

    /// Parses the next node. Returns `None` at the end of a list or a map.
    fn node(&mut self, depth: usize) -> Result<Option<Rc<Node>>, String> {
        if depth > DEPTH_MAX {
            return Err(format!("line {} is nested more than {DEPTH_MAX} deep", self.line));
        }
        let (anchor, node) = match self.next()? {
            EventData::Alias { anchor } => {
                let unknown = || format!("line {} names the anchor {anchor:?}, which no earlier value has", self.line);
                return self.anchors.get(&anchor).cloned().map(Some).ok_or_else(unknown);
            }
            EventData::Scalar { anchor, tag, value, style, .. } => {
                let is_plain = tag.map_or(style == ScalarStyle::Plain, |tag| !tag.ends_with(":str"));
                let is_null = is_plain && matches!(value.as_str(), "" | "~" | "null" | "Null" | "NULL");
                (anchor, if is_null { Node::Null } else { Node::Scalar { text: value, is_plain } })
            }
            EventData::SequenceStart { anchor, .. } => {
                let items = std::iter::from_fn(|| self.node(depth + 1).transpose());
                (anchor, Node::List(items.collect::<Result<_, _>>()?))
            }
            EventData::MappingStart { anchor, .. } => {
                let has_anchor = anchor.is_some();
                (anchor, Node::Map { entries: self.entries(depth + 1)?, has_anchor })
            }
            _ => return Ok(None),
        };
        let node = Rc::new(node);
        self.anchors.extend(anchor.map(|anchor| (anchor, node.clone())));
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<BTreeMap<String, Rc<Node>>, String> {
        let (mut entries, mut written) = (BTreeMap::new(), BTreeSet::new());
        while let Some(key) = self.node(depth)? {
            let line = self.line;
            let (Node::Scalar { text: key, is_plain }, Some(value)) = (&*key, self.node(depth)?) else {
                return Err(format!("the key on line {line} is not text"));
            };
            if !(*is_plain && key == MERGE_KEY) {
                if !written.insert(key.clone()) {
                    self.warnings.push(format!("line {line} sets {key:?} again, so the earlier value has no effect"));
                }
                if let Some(earlier) = entries.insert(key.clone(), value.clone())
                    && let Some(guard) = keys_of(&earlier)
                        .find(|&old| is_access_control_key(old) && keys_of(&value).all(|new| new != old))
                {
                    return Err(format!("line {line} sets {key:?} again, which drops its {guard:?}; join the two"));
                }
                continue;
            }
            let sources = if let Node::List(items) = &*value { items } else { std::slice::from_ref(&value) };
            for source in sources.iter().rev() {
                let Node::Map { entries: merged, .. } = &**source else {
                    return Err(format!("line {line} merges something that is not a map"));
                };
                // Contrary to YAML's rules, etcd lets a merge replace the keys above it.
                for key in merged.keys().filter(|key| written.contains(*key)) {
                    self.warnings.push(format!("line {line} merges {key:?} in, so the earlier value has no effect"));
                }
                entries.extend(merged.clone());
            }
        }
        Ok(entries)
    }
}
