//! Conditions joined by `not`, `and` and `or`. These bind in that order.

use std::iter::Peekable;
use std::vec::IntoIter;

use serde_json::Value;

use super::condition::{Condition, Operator};
use super::shape::Shape;
use super::tokens::Token;

/// How deeply parentheses and `not` may nest.
pub const FILTER_DEPTH_MAX: usize = 32;
/// How often one filter may use `matches`.
pub const FILTER_PATTERNS_MAX: usize = 8;

pub enum Expression {
    Any(Vec<Expression>),
    All(Vec<Expression>),
    Not(Box<Expression>),
    Condition(Condition),
}

impl Expression {
    pub fn parse(tokens: Vec<Token>, shape: Shape) -> Result<Self, String> {
        let mut parser = Parser { tokens: tokens.into_iter().peekable(), shape, patterns: 0 };
        let expression = parser.any(0)?;
        match parser.tokens.peek() {
            None => Ok(expression),
            Some(_) => Err(parser.expected("`and`, `or` or the end")),
        }
    }

    pub fn holds(&self, record: &Value) -> bool {
        match self {
            Self::Any(parts) => parts.iter().any(|part| part.holds(record)),
            Self::All(parts) => parts.iter().all(|part| part.holds(record)),
            Self::Not(inner) => !inner.holds(record),
            Self::Condition(condition) => condition.holds(record),
        }
    }
}

struct Parser {
    tokens: Peekable<IntoIter<Token>>,
    shape: Shape,
    patterns: usize,
}

impl Parser {
    /// Takes the next token if it is this keyword or sign.
    fn take(&mut self, text: &str) -> bool {
        let is_wanted = |token: &Token| match token {
            Token::Word(steps) => *steps == [text],
            Token::Sign(sign) => *sign == text,
            Token::Literal(_) => false,
        };
        self.tokens.next_if(is_wanted).is_some()
    }

    fn expected(&mut self, what: &str) -> String {
        match self.tokens.peek() {
            Some(token) => format!("{what} should come in place of {:?}", text_of(token)),
            None => format!("it ends where {what} should come"),
        }
    }

    fn any(&mut self, depth: usize) -> Result<Expression, String> {
        let mut parts = vec![self.all(depth)?];
        while self.take("or") {
            parts.push(self.all(depth)?);
        }
        Ok(Expression::Any(parts))
    }

    fn all(&mut self, depth: usize) -> Result<Expression, String> {
        let mut parts = vec![self.term(depth)?];
        while self.take("and") {
            parts.push(self.term(depth)?);
        }
        Ok(Expression::All(parts))
    }

    fn term(&mut self, depth: usize) -> Result<Expression, String> {
        if depth > FILTER_DEPTH_MAX {
            Err(format!("it nests more than {FILTER_DEPTH_MAX} deep"))
        } else if self.take("not") {
            Ok(Expression::Not(Box::new(self.term(depth + 1)?)))
        } else if self.take("(") {
            let inner = self.any(depth + 1)?;
            if self.take(")") { Ok(inner) } else { Err(self.expected("`)`")) }
        } else {
            self.condition().map(Expression::Condition)
        }
    }

    fn operand(&mut self) -> Result<Token, String> {
        let operand = self.tokens.next_if(|token| !matches!(token, Token::Sign(_)));
        operand.ok_or_else(|| self.expected("a selector or a value"))
    }

    fn value(&mut self) -> Result<String, String> {
        self.operand().map(|token| text_of(&token))
    }

    fn condition(&mut self) -> Result<Condition, String> {
        let mut subject = self.operand()?;
        let (operator, is_negated) = if self.take("==") {
            (Operator::Equals(self.value()?), false)
        } else if self.take("!=") {
            (Operator::Equals(self.value()?), true)
        } else if self.take("is") {
            let is_negated = self.take("not");
            if !self.take("empty") {
                return Err(self.expected("`empty`"));
            }
            (Operator::IsEmpty, is_negated)
        } else {
            let is_negated = self.take("not");
            let operator = if self.take("in") {
                Operator::Contains(text_of(&std::mem::replace(&mut subject, self.operand()?)))
            } else if self.take("contains") {
                Operator::Contains(self.value()?)
            } else if self.take("matches") {
                self.patterns += 1;
                if self.patterns > FILTER_PATTERNS_MAX {
                    return Err(format!("it has more than {FILTER_PATTERNS_MAX} regular expressions"));
                }
                Operator::matches(&self.value()?)?
            } else {
                return Err(self.expected("an operator"));
            };
            (operator, is_negated)
        };
        match subject {
            Token::Word(selector) => Condition::new(self.shape, selector, operator, is_negated),
            other => Err(format!("{:?} is no selector", text_of(&other))),
        }
    }
}

fn text_of(token: &Token) -> String {
    match token {
        Token::Word(steps) => steps.join("."),
        Token::Literal(text) => text.clone(),
        Token::Sign(sign) => (*sign).into(),
    }
}
