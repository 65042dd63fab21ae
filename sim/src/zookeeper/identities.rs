//! Who the ZooKeeper clients can be. The digests are written out, so that no checker relies on the members' hashing.

/// The value for the members' `super_digest`. Where it is not set, `root:key` is an ordinary login.
pub const SUPER_DIGEST: &str = "root:2GW+RGQ6yu5OYgYEkBr0X1UZ2L0=";

/// A secret for addAuth, and the id that it proves in the `digest` scheme.
#[derive(Clone, Copy)]
pub struct Login {
    pub secret: &'static str,
    pub id: &'static str,
}

pub const ALICE: Login = Login { secret: "alice:one", id: "alice:Cuk7ajo4ciREnCr0kLoqUur5dbU=" };
pub const BOB: Login = Login { secret: "bob:two", id: "bob:yqVrLFrvoaI9z9fohteaNPJvRu8=" };
pub const LOGINS: [Login; 5] = [
    ALICE,
    BOB,
    Login { secret: "alice:wrong", id: "alice:9ussi3jBkbd4no1raUvxHSkUEN8=" },
    Login { secret: "carol", id: "carol:KLkrVu5kuS67cthl8XLvAMcI34M=" },
    Login { secret: "root:key", id: SUPER_DIGEST },
];

/// The subject of the only client certificate.
pub const SUBJECT: &str = "CN=bob";
