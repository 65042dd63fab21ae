//! One comparison of a filter: a selector, an operator and a value.

use regex_automata::Input;
use regex_automata::dfa::{Automaton, StartKind, dense};
use regex_automata::nfa::thompson;
use regex_automata::util::syntax;
use serde_json::Value;

use super::shape::Shape;
use crate::consul::api::query::parse_flag;

/// The memory for each stage of compiling a regular expression. The result then matches in linear time.
pub const PATTERN_MEMORY_BYTES_MAX: usize = 128 << 10;
const PATTERN_DEPTH_MAX: u32 = 32;

pub enum Operator {
    Equals(String),
    IsEmpty,
    Contains(String),
    Matches(Box<dense::DFA<Vec<u32>>>),
}

impl Operator {
    pub fn matches(pattern: &str) -> Result<Self, String> {
        let limit = Some(PATTERN_MEMORY_BYTES_MAX);
        let sizes = dense::Config::new().dfa_size_limit(limit).determinize_size_limit(limit);
        dense::Builder::new()
            .configure(sizes.start_kind(StartKind::Unanchored))
            // As in Go, `\d` and `\w` are ASCII. Unicode's tables are not in the binary.
            .syntax(syntax::Config::new().unicode(false).utf8(false).nest_limit(PATTERN_DEPTH_MAX))
            .thompson(thompson::Config::new().utf8(false).nfa_size_limit(limit))
            .build(pattern)
            .map(|automaton| Self::Matches(Box::new(automaton)))
            .map_err(|_| format!("the regular expression {pattern:?} is malformed or too complex"))
    }
}

pub struct Condition {
    shape: Shape,
    selector: Vec<String>,
    operator: Operator,
    is_negated: bool,
}

impl Condition {
    /// Checks that records of `shape` have the selector, and that the operator and its value fit what it selects.
    pub fn new(shape: Shape, selector: Vec<String>, mut operator: Operator, is_negated: bool) -> Result<Self, String> {
        let name = selector.join(".");
        let selected = selector.iter().try_fold(shape, |shape, step| shape.step(step));
        match (selected.ok_or_else(|| format!("there is no selector {name:?}"))?, &mut operator) {
            (Shape::Number, Operator::Equals(value)) => {
                let number: i64 =
                    value.parse().map_err(|_| format!("{name} is a whole number, and {value:?} is not"))?;
                *value = number.to_string();
            }
            (Shape::Flag, Operator::Equals(value)) => {
                let flag = parse_flag(value).ok_or_else(|| format!("{name} is true or false, and {value:?} is not"))?;
                *value = flag.to_string();
            }
            (Shape::Text, Operator::Equals(_) | Operator::Contains(_) | Operator::Matches(_))
            | (Shape::List(Shape::Text) | Shape::Map(_), Operator::Contains(_))
            | (Shape::List(_) | Shape::Map(_), Operator::IsEmpty) => {}
            _ => return Err(format!("the operator does not apply to {name}")),
        }
        Ok(Self { shape, selector, operator, is_negated })
    }

    pub fn holds(&self, record: &Value) -> bool {
        self.holds_below(record, self.shape, &self.selector)
    }

    fn holds_below(&self, value: &Value, shape: Shape, steps: &[String]) -> bool {
        let Some((step, later)) = steps.split_first() else { return self.test(value, shape) != self.is_negated };
        match (shape, shape.step(step)) {
            // One item is enough, also under a negated operator.
            (Shape::List(item), _) => items(value).iter().any(|each| self.holds_below(each, *item, steps)),
            // A key that a map lacks is empty, and equals and contains nothing. Consul lets it match any pattern,
            // and also fail to match it.
            (Shape::Map(_), _) if value.get(step).is_none() => match self.operator {
                Operator::Equals(_) | Operator::Contains(_) => self.is_negated,
                Operator::IsEmpty => !self.is_negated,
                Operator::Matches(_) => true,
            },
            (_, inner) => inner.is_some_and(|inner| self.holds_below(&value[step], inner, later)),
        }
    }

    /// A field that the JSON leaves out counts as empty, zero or false.
    fn test(&self, value: &Value, shape: Shape) -> bool {
        let text = value.as_str().unwrap_or_default();
        match (&self.operator, shape) {
            (Operator::Equals(wanted), Shape::Number) => value.as_i64().unwrap_or(0).to_string() == *wanted,
            (Operator::Equals(wanted), Shape::Flag) => value.as_bool().unwrap_or(false).to_string() == *wanted,
            (Operator::Equals(wanted), _) => text == wanted,
            (Operator::IsEmpty, _) => items(value).is_empty() && value.as_object().is_none_or(|map| map.is_empty()),
            (Operator::Contains(wanted), Shape::List(_)) => items(value).iter().any(|item| item == wanted),
            (Operator::Contains(wanted), Shape::Map(_)) => value.get(wanted).is_some(),
            (Operator::Contains(wanted), _) => text.contains(wanted),
            (Operator::Matches(automaton), _) => {
                matches!(automaton.try_search_fwd(&Input::new(text).earliest(true)), Ok(Some(_)))
            }
        }
    }
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}
