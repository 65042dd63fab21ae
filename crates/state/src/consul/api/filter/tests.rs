use proptest::prelude::*;
use serde_json::{Value, json};

use super::Shape::*;
use super::expression::{FILTER_DEPTH_MAX, FILTER_PATTERNS_MAX};
use super::{FILTER_BYTES_MAX, Filter, Shape};

const SHAPE: Shape = Record(&[
    ("Name", Text),
    ("Kind", Text),
    ("Port", Number),
    ("Native", Flag),
    ("Tags", List(&Text)),
    ("Meta", Map(&Text)),
    ("Labels", Map(&Text)),
    ("Checks", List(&Record(&[("Status", Text)]))),
]);

fn record() -> Value {
    json!({
        "Name": "web-1",
        "Port": 80,
        "Tags": ["a", "b.c"],
        "Meta": {"env": "prod", "a-b": "say \"é\""},
        "Labels": null,
        "Checks": [{"Status": "passing"}, {"Status": "warning"}],
    })
}

#[track_caller]
fn assert_all(expected: bool, filters: &[&str]) {
    for text in filters {
        assert_eq!(Filter::parse(text, SHAPE).map(|filter| filter.accepts(record)), Ok(expected), "{text}");
    }
}

#[track_caller]
fn error_of(text: &str) -> String {
    Filter::parse(text, SHAPE).err().unwrap_or_else(|| panic!("{text} is accepted"))
}

#[test]
fn each_operator_has_its_negation() {
    assert_all(true, &["", r#"Name == "web-1""#, "Port==80", "Port != 81", "Tags is not empty", "Labels is empty"]);
    assert_all(true, &["a in Tags", "b.c in Tags", "b not in Tags", "env in Meta", "eb in Name", "Tags contains `a`"]);
    assert_all(true, &["Meta not contains prod", r"Name matches `^w\w+-\d$`", "Name not matches `^eb`"]);
    assert_all(false, &["Name == web", "Port != 80", "Tags is empty", "Labels is not empty", "A in Tags"]);
    assert_all(false, &["a not in Tags", "Meta contains prod", "Name matches WEB", "Name not matches `(?i)WEB`"]);
}

#[test]
fn a_field_that_is_left_out_is_zero_but_a_missing_key_equals_nothing() {
    assert_all(true, &[r#"Kind == """#, "Native == false", "Native != T", r#"Meta.x != """#, "a not in Labels.x"]);
    assert_all(false, &[r#"Meta.x == """#, "Native == true", "a in Meta.x"]);
}

#[test]
fn an_index_takes_any_key() {
    assert_all(true, &[r#"Meta["a-b"] == "say \"é\"""#, "Meta[ `env` ] == prod", r#"Meta["a-b"] matches "é""#]);
}

#[test]
fn one_item_of_a_list_is_enough() {
    assert_all(true, &["Checks.Status == warning", "Checks.Status != warning", "not Checks.Status == critical"]);
    assert_all(false, &["Checks.Status == critical", "not Checks.Status != passing"]);
}

#[test]
fn not_binds_tighter_than_and_which_binds_tighter_than_or() {
    assert_all(true, &["Port == 80 or Port == 1 and Port == 2", "not Port == 80 or Port == 80", "not not Port == 80"]);
    assert_all(false, &["(Port == 80 or Port == 1) and Port == 2", "not (Port == 1 or Port == 80)"]);
}

#[test]
fn an_error_names_the_mistake() {
    for (text, error) in [
        ("name == a", r#"there is no selector "name""#),
        ("Meta.a.b == a", r#"there is no selector "Meta.a.b""#),
        ("Tags == a", "the operator does not apply to Tags"),
        ("a in Checks", "the operator does not apply to Checks"),
        ("Port == x", r#"Port is a whole number, and "x" is not"#),
        ("Name == 1a", r#""1a" is no number, so it needs quotes"#),
        ("Name = a", r#"it cannot be read from "= a" on"#),
        ("(Name == a", "it ends where `)` should come"),
        ("Name == a b", r#"`and`, `or` or the end should come in place of "b""#),
        ("1 == Port", r#""1" is no selector"#),
        ("Name == `a", "a string has no closing quote"),
        ("Name matches `(`", r#"the regular expression "(" is malformed or too complex"#),
    ] {
        assert_eq!(error_of(text), error);
    }
}

#[test]
fn a_filter_may_reach_each_limit_but_not_pass_it() {
    let long = |bytes: usize| format!("Name != {}", "a".repeat(bytes - 8));
    let deep = |depth| format!("{}Port == 80{}", "(".repeat(depth), ")".repeat(depth));
    let patterns = |count| vec!["Name matches w"; count].join(" and ");
    assert_all(true, &[&long(FILTER_BYTES_MAX), &deep(FILTER_DEPTH_MAX), &patterns(FILTER_PATTERNS_MAX)]);
    assert!(error_of(&long(FILTER_BYTES_MAX + 1)).contains("longer"));
    assert!(error_of(&deep(FILTER_DEPTH_MAX + 1)).contains("deep"));
    assert!(error_of(&format!("{}Port == 80", "not ".repeat(1000))).contains("deep"));
    assert!(error_of(&patterns(FILTER_PATTERNS_MAX + 1)).contains("regular expressions"));
    for pattern in ["((a{99}){99}){99}", "a[ab]{30}c"] {
        assert!(error_of(&format!("Name matches `{pattern}`")).contains("too complex"));
    }
}

proptest! {
    #[test]
    fn not_inverts_whatever_can_be_read(text in r#"(Name|Meta|Tags| in | is |not |empty|==|[.\[\]"`\\é1a ]){1,7}"#) {
        if let Ok(filter) = Filter::parse(&text, SHAPE) {
            let inverse = Filter::parse(&format!("not ({text})"), SHAPE).unwrap();
            prop_assert_ne!(filter.accepts(record), inverse.accepts(record));
        }
    }
}
