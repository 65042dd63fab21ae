//! Splits a filter into words, literals and signs.

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    /// A selector with its steps, a keyword, or a value without quotes.
    Word(Vec<String>),
    /// A number or a quoted string.
    Literal(String),
    Sign(&'static str),
}

const SIGNS: [&str; 4] = ["(", ")", "==", "!="];

pub fn split(text: &str) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let mut rest = text.trim_ascii_start();
    while let Some(first) = rest.chars().next() {
        tokens.push(match first {
            '"' | '`' => Token::Literal(string(&mut rest)?),
            '-' | '0'..='9' => Token::Literal(number(&mut rest)?),
            'a'..='z' | 'A'..='Z' => Token::Word(steps(&mut rest)?),
            _ => Token::Sign(SIGNS.into_iter().find(|sign| skip(&mut rest, sign)).ok_or_else(|| unexpected(rest))?),
        });
        rest = rest.trim_ascii_start();
    }
    Ok(tokens)
}

fn unexpected(rest: &str) -> String {
    match rest {
        "" => "it ends too early".into(),
        _ => format!("it cannot be read from {rest:?} on"),
    }
}

fn skip(rest: &mut &str, prefix: &str) -> bool {
    rest.strip_prefix(prefix).map(|after| *rest = after).is_some()
}

fn take_while<'a>(rest: &mut &'a str, belongs: impl Fn(char) -> bool) -> &'a str {
    let (taken, after) = rest.split_at(rest.find(|each| !belongs(each)).unwrap_or(rest.len()));
    *rest = after;
    taken
}

fn steps(rest: &mut &str) -> Result<Vec<String>, String> {
    let mut steps = vec![name(rest)?];
    loop {
        if skip(rest, ".") {
            steps.push(name(rest)?);
        } else if skip(rest, "[") {
            *rest = rest.trim_ascii_start();
            steps.push(string(rest)?);
            *rest = rest.trim_ascii_start();
            if !skip(rest, "]") {
                return Err(unexpected(rest));
            }
        } else {
            return Ok(steps);
        }
    }
}

fn name(rest: &mut &str) -> Result<String, String> {
    if !rest.starts_with(|first: char| first.is_ascii_alphabetic()) {
        return Err(unexpected(rest));
    }
    Ok(take_while(rest, |each| each.is_ascii_alphanumeric() || each == '_').into())
}

fn number(rest: &mut &str) -> Result<String, String> {
    let text = take_while(rest, |each| !each.is_ascii_whitespace() && each != ')');
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let is_number = unsigned.splitn(2, '.').all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit()));
    if is_number { Ok(text.into()) } else { Err(format!("{text:?} is no number, so it needs quotes")) }
}

fn string(rest: &mut &str) -> Result<String, String> {
    if skip(rest, "`") {
        let (text, after) = rest.split_once('`').ok_or("a string has no closing quote")?;
        *rest = after;
        return Ok(text.into());
    }
    if !rest.starts_with('"') {
        return Err(unexpected(rest));
    }
    let mut strings = serde_json::Deserializer::from_str(rest).into_iter::<String>();
    let text = strings.next().and_then(Result::ok).ok_or("a string has no closing quote, or an unknown escape")?;
    *rest = &rest[strings.byte_offset()..];
    Ok(text)
}
