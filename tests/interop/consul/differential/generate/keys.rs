//! Requests for keys, transactions and sessions.

use serde_json::json;

use super::{Generator, NODES, Request, object};

const KEYS: [&str; 8] = ["a", "a/", "a/1", "a/2", "a/b/c", "ab", "B", "c:d"];
const PREFIXES: [&str; 7] = ["", "a", "a/", "a/b", "b", "B", "c"];
const UNKNOWN_SESSION: &str = "00000000-0000-0000-0000-000000000001";
/// How many of the latest sessions are used.
const RECENT_SESSIONS: usize = 4;

impl Generator {
    pub fn key(&mut self) -> &'static str {
        self.pick(&KEYS)
    }

    pub fn session(&mut self) -> String {
        let back = self.below(RECENT_SESSIONS);
        let recent = self.sessions.iter().nth_back(back).cloned();
        recent.filter(|_| !self.one_in(20)).unwrap_or_else(|| UNKNOWN_SESSION.to_owned())
    }

    fn index(&mut self, key: &str) -> String {
        let last_read = self.key_indexes.get(key).cloned();
        last_read.filter(|_| !self.one_in(4)).unwrap_or_else(|| self.pick(&["0", "0", "99999999"]).to_owned())
    }

    pub fn list_keys(&mut self) -> Request {
        if self.one_in(6) {
            return Request::get(format!("kv/{}?raw", self.key()));
        }
        let options = ["recurse", "recurse=false", "keys", "keys&separator=/", "keys&separator=b", "keys&recurse"];
        Request::get(format!("kv/{}?{}", self.pick(&PREFIXES), self.pick(&options)))
    }

    pub fn put_key(&mut self) -> Request {
        let key = if self.one_in(50) { "" } else { self.key() };
        let condition = match self.below(20) {
            0..4 => format!("cas={}", self.index(key)),
            4..10 => format!("acquire={}", self.session()),
            10..13 => format!("release={}", self.session()),
            13 => self.pick(&["cas=x", "cas=-1", "cas=0&acquire=x", "acquire=x&release=x"]).to_owned(),
            _ => String::new(),
        };
        let flags = self.sometimes(4, &["&flags=0", "&flags=7", "&flags=18446744073709551615", "&flags=x"]);
        Request::put(format!("kv/{key}?{condition}{flags}"), self.pick(&["", "x", "x", "é<b>"]))
    }

    pub fn delete_key(&mut self) -> Request {
        let key = self.key();
        let path = match self.below(10) {
            0 => format!("kv/{}?recurse", self.pick(&PREFIXES)),
            1 => self.pick(&["kv/", "kv/a?recurse&cas=1", "kv/a?cas=x"]).to_owned(),
            2..6 => format!("kv/{key}?cas={}", self.index(key)),
            _ => format!("kv/{key}"),
        };
        Request::new("DELETE", path, "")
    }

    pub fn txn(&mut self) -> Request {
        let operations = Vec::from_iter((0..self.pick(&[0, 1, 1, 2, 2, 2, 3, 4])).map(|_| self.operation()));
        Request::put("txn", format!("[{}]", operations.join(",")))
    }

    fn operation(&mut self) -> String {
        let verb = self.pick(&[
            "set",
            "set",
            "set",
            "cas",
            "lock",
            "unlock",
            "get",
            "get",
            "get-tree",
            "check-index",
            "check-session",
            "check-not-exists",
            "delete",
            "delete-tree",
            "delete-cas",
        ]);
        let key = if verb.ends_with("tree") { self.pick(&PREFIXES[1..]) } else { self.key() };
        let (index, session) = (self.index(key), self.session());
        let (value, flags) = (self.pick(&["null", r#""""#, r#""eA==""#, r#""AP8=""#]), self.pick(&[0, 0, 7]));
        // The index is not JSON until a side has been chosen.
        let rest = format!(r#""Value":{value},"Flags":{flags},"Index":{index},"Session":"{session}""#);
        format!(r#"{{"KV":{{"Verb":"{verb}","Key":"{key}",{rest}}}}}"#)
    }

    /// A session whose TTL and lock delay cannot run out during the test.
    pub fn create_session(&mut self) -> Request {
        let node = self.sometimes(4, &[json!("a1"), json!("N2"), json!("nowhere")]);
        let checks = [json!([]), json!([]), json!(["disk"]), json!(["serfHealth", "service:web"]), json!(["ping"])];
        let checks = self.sometimes(if node.is_null() { 3 } else { 1 }, &checks);
        let fields = object([
            ("Name", self.sometimes(2, &[json!("leader")])),
            ("Node", node),
            (if checks == json!([]) { self.pick(&["Checks", "NodeChecks"]) } else { "NodeChecks" }, checks),
            ("LockDelay", json!("0s")),
            ("Behavior", self.sometimes(2, &["release", "delete", "delete", "delete", "keep"].map(|name| json!(name)))),
            ("TTL", self.sometimes(3, &["1h", "3600s", "24h", "9s", "25h", "soon"].map(|ttl| json!(ttl)))),
        ]);
        Request::put("session/create", fields)
    }

    pub fn use_session(&mut self) -> Request {
        match self.below(8) {
            0 | 1 => Request::put(format!("session/renew/{}", self.session()), ""),
            2 | 3 => Request::put(format!("session/destroy/{}", self.session()), ""),
            4 | 5 => Request::get(format!("session/info/{}", self.session())),
            6 => Request::get(format!("session/node/{}", self.pick(&NODES))),
            _ => Request::get("session/list"),
        }
    }
}
