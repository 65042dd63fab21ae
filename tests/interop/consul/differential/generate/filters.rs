//! Filter expressions, well-formed or not.

use super::Generator;

/// Selectors, each with values that it often has or contains.
type Selectors = &'static [(&'static str, &'static [&'static str])];

pub const NODE: Selectors = &[
    ("Node", &["m0", "a1", r#""z.3""#]),
    ("Meta", &["rack", "url"]),
    ("Meta.rack", &["r1", r#""""#]),
    (r#"TaggedAddresses["nat"]"#, &["`192.0.2.9`"]),
];
pub const SERVICE: Selectors = &[
    ("ID", &["web", "`db/1`"]),
    ("Kind", &[r#""""#]),
    ("Tags", &["v1", "blue"]),
    ("Meta.env", &["prod", "t"]),
    (r#"Meta["a-b"]"#, &[r#""""#]),
    ("TaggedAddresses.wan.Port", &["443"]),
    ("Weights.Passing", &["1", "3", "1.5"]),
    ("EnableTagOverride", &["true", "false", "yes"]),
];
pub const INSTANCE: Selectors = &[
    ("Node", &["m0", "N2"]),
    ("NodeMeta.rack", &["r1"]),
    ("ServiceName", &["web", "Web"]),
    ("ServiceTags", &["v1", "Blue"]),
    ("ServiceAddress", &["`10.0.0.1`", "host.test"]),
    ("ServiceConnect.Native", &["false"]),
];
pub const CHECK: Selectors = &[
    ("CheckID", &["disk", "`service:web`"]),
    ("Status", &["passing", "critical"]),
    ("ServiceID", &[r#""""#, "web"]),
    ("ServiceTags", &["v1"]),
    ("Type", &["ttl", "http"]),
];
pub const HEALTH: Selectors = &[
    ("Node.Meta.rack", &["r1", "r2"]),
    ("Service.Tags", &["v1", "blue"]),
    ("Service.Meta.env", &["prod"]),
    ("Service.Port", &["80", "0", "-1"]),
    ("Checks", &["a"]),
    ("Checks.Status", &["passing", "warning"]),
    ("Checks.ServiceTags", &["v2"]),
];

impl Generator {
    /// The parameter `filter`, or else nothing.
    pub(super) fn filter(&mut self, selectors: Selectors) -> String {
        let text = match self.below(30) {
            0 => self.pick(&["Nothing == 1", "(", "ID ==", "ID = a", "a in", "1 == ID"]).to_owned(),
            1..12 => self.expression(selectors, 2),
            _ => return String::new(),
        };
        format!("filter={}", form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>())
    }

    fn expression(&mut self, selectors: Selectors, depth: usize) -> String {
        let (form, mut inner) = (if depth == 0 { 0 } else { self.below(8) }, || self.expression(selectors, depth - 1));
        match form {
            4 => format!("not {}", inner()),
            5 => format!("{} and {}", inner(), inner()),
            6 => format!("{} or {}", inner(), inner()),
            7 => format!("({})", inner()),
            _ => self.condition(selectors),
        }
    }

    fn condition(&mut self, selectors: Selectors) -> String {
        let (selector, values) = self.pick(selectors);
        let (value, not) = (self.pick(values), self.sometimes(3, &["not "]));
        let is_collection = ["Tags", "Meta", "Checks"].iter().any(|name| selector.ends_with(name));
        // Most operators fit the selector. The servers' own nodes differ in whether their `Meta` is empty.
        match if self.one_in(12) {
            self.below(7)
        } else if is_collection {
            self.below(3)
        } else {
            2 + self.below(5)
        } {
            0 if selector != "Meta" => format!("{selector} is {not}empty"),
            0 | 1 => format!("{value} {not}in {selector}"),
            2 => format!("{selector} {not}contains {value}"),
            3 => format!("{selector} {not}matches `{}`", self.pick(&[r"^\w+$", "(?i)WEB|pass", r"\d", "^$", "("])),
            _ => format!("{selector} {} {value}", if not.is_empty() { "==" } else { "!=" }),
        }
    }
}
