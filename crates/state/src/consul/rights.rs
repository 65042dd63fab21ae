//! Who may do what through Consul's API. Keys, services and nodes each have a name among etcd's keys, and a user has the
//! rights that their roles give to that name.

use super::{Refusal, View};
use crate::auth::{Auth, KeyRights, Right};
use crate::discovery::registry;
use crate::keys::key_range::{KeyRange, prefix_end};
use crate::proto::consul::command::Kind;
use crate::proto::consul::key_operation::Verb;
use crate::proto::consul::{Check, Deregister, KeyOperation, Register, Session};
use crate::proto::store::Identity;
use crate::services::keys::HOSTS;

pub const KEYS_PREFIX: &str = "/quorate/consul/kv/";
pub const NODES_PREFIX: &str = "/quorate/consul/nodes/";

/// The rights of one request.
#[derive(Clone)]
pub struct Rights {
    /// While auth is off, it is empty unless the request has a known token.
    pub(super) user: String,
    keys: KeyRights,
}

impl Rights {
    /// Whether everything is allowed, as for root or while auth is off.
    pub fn are_all(&self) -> bool {
        self.keys.are_all()
    }

    pub fn to_key(&self, right: Right, key: &str) -> bool {
        self.to_name(right, KEYS_PREFIX, key)
    }

    /// Whether the right covers every key that begins with `prefix`.
    pub fn to_tree(&self, right: Right, prefix: &str) -> bool {
        self.are_all() || self.to_prefix(right, &[KEYS_PREFIX, prefix].concat())
    }

    pub fn to_service(&self, right: Right, name: &str) -> bool {
        // A slash would make the name pass for a part of another service's prefix.
        self.are_all()
            || self.to_prefix(right, &format!("{}{}/", registry::PREFIX, name.to_lowercase().replace('/', "%2f")))
    }

    /// Whether the node's record, and its checks that belong to no service, may be changed. Anyone may read them.
    pub fn to_change_node(&self, name: &str) -> bool {
        self.to_name(Right::Write, NODES_PREFIX, &name.to_lowercase())
    }

    /// Whether the caller may act as the agent of this host.
    pub fn to_be_agent(&self, host: &str) -> bool {
        self.to_name(Right::Write, HOSTS, host)
    }

    fn to_use(&self, session: &Session) -> bool {
        self.are_all() || session.owner.is_empty() || session.owner == self.user
    }

    fn to_name(&self, right: Right, prefix: &str, name: &str) -> bool {
        self.are_all() || self.keys.cover(right, KeyRange::new([prefix, name].concat().as_bytes(), &[]))
    }

    fn to_prefix(&self, right: Right, prefix: &str) -> bool {
        self.keys.cover(right, KeyRange::new(prefix.as_bytes(), &prefix_end(prefix.as_bytes())))
    }
}

impl View {
    /// The rights of the token with this digest, or those of `caller` if the digest is empty.
    pub fn rights(&self, auth: &Auth, token_digest: &[u8], caller: &Identity) -> Result<Rights, Refusal> {
        let identity = match self.tokens.get(token_digest) {
            // A session that is created with a token then still belongs to its user once auth is on.
            token if !auth.is_enabled() => {
                return Ok(Rights {
                    user: token.map(|token| token.user.clone()).unwrap_or_default(),
                    keys: KeyRights::ALL,
                });
            }
            _ if token_digest.is_empty() => caller.clone(),
            // Like a certificate, a token outlasts changes of its user's password.
            Some(token) => Identity::by_certificate(token.user.clone()),
            None => return Err(Refusal::new(403, "ACL not found: auth is on, and the token is missing or revoked")),
        };
        Ok(Rights { keys: auth.key_rights(&identity)?, user: identity.user })
    }

    pub fn check_rights(&self, command: &Kind, rights: &Rights) -> Result<(), Refusal> {
        let is_allowed = rights.are_all()
            || match command {
                Kind::Txn(txn) => txn.operations.iter().all(|operation| self.may_run(operation, rights)),
                Kind::CreateSession(_) => true,
                Kind::RenewSession(id) | Kind::DestroySession(id) => self.may_use_session(id, rights),
                Kind::Register(register) => self.may_register(register, rights),
                Kind::Deregister(Deregister { datacenter, node, service_id, check_id, .. }) => {
                    self.may_change(datacenter, node, service_id, check_id, rights)
                }
                Kind::UpdateCheck(update) => update.result.as_ref().is_none_or(|result| {
                    self.may_change(&update.datacenter, &update.node, "", &result.check_id, rights)
                }),
                Kind::Report(report) => report.node.as_ref().is_some_and(|node| rights.to_be_agent(&node.name)),
                Kind::Begin(_) | Kind::AddToken(_) | Kind::RevokeToken(_) => false,
            };
        if is_allowed { Ok(()) } else { Err(Refusal::denied()) }
    }

    pub(super) fn may_run(&self, operation: &KeyOperation, rights: &Rights) -> bool {
        let right = if operation.only_reads() { Right::Read } else { Right::Write };
        let takes_session = matches!(operation.verb(), Verb::Lock | Verb::Unlock);
        let key = &operation.key;
        (if operation.covers_tree() { rights.to_tree(right, key) } else { rights.to_key(right, key) })
            && (!takes_session || self.may_use_session(&operation.session, rights))
    }

    fn may_use_session(&self, id: &str, rights: &Rights) -> bool {
        self.session(id).is_none_or(|session| rights.to_use(session))
    }

    /// Whether a service may be changed if `service_id` is set, or else a check if `check_id` is, or else the node.
    fn may_change(&self, datacenter: &str, node: &str, service_id: &str, check_id: &str, rights: &Rights) -> bool {
        let entry = self.catalog.node(datacenter, node);
        let service_id = match entry.and_then(|entry| entry.check(check_id)) {
            _ if !service_id.is_empty() || check_id.is_empty() => service_id,
            Some(check) => &check.service_id,
            None => return true,
        };
        if service_id.is_empty() {
            return rights.to_change_node(node);
        }
        let service = entry.and_then(|entry| entry.service(service_id));
        service.is_none_or(|service| rights.to_service(Right::Write, &service.name))
    }

    /// Asks for the rights to what is written, and to what it replaces.
    fn may_register(&self, register: &Register, rights: &Rights) -> bool {
        let Some(node) = &register.node else { return true };
        let may_change =
            |service: &str, check: &str| self.may_change(&node.datacenter, &node.name, service, check, rights);
        let may_write = |check: &Check| may_change(&check.service_id, "") && may_change("", &check.id);
        (register.by_agent || self.node_after(register).is_none() || rights.to_change_node(&node.name))
            && register.service.iter().all(|new| rights.to_service(Right::Write, &new.name) && may_change(&new.id, ""))
            && register.checks.iter().all(may_write)
    }
}
