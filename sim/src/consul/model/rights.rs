//! What a token, or a caller without one, may do through Consul's API.

use quorate_state::proto::authpb::permission::Type;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::key_operation::Verb;
use quorate_state::proto::consul::{Deregister, KeyOperation, Register};
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::identity::Proof;

use super::keys::is_read;
use super::section::{NodeName, Section, node_name};
use crate::auth::model::{Access, Rights};

pub const KEYS: &str = "/quorate/consul/kv/";
pub const NODES: &str = "/quorate/consul/nodes/";
pub const REGISTRY: &str = "/quorate/registry/";

pub fn certificate_of(user: &str) -> Identity {
    Identity { proof: Proof::Certificate.into(), user: user.to_owned(), auth_revision: 0 }
}

/// The first key after all that begin with `prefix`, which is ASCII.
pub fn end_of(prefix: &str) -> Vec<u8> {
    let mut end = prefix.as_bytes().to_vec();
    end.last_mut().into_iter().for_each(|last| *last += 1);
    end
}

/// The rights of one request.
pub struct Grants<'a> {
    access: Access<'a>,
    /// While auth is off, it is empty unless there is a known token.
    pub user: String,
}

impl<'a> Grants<'a> {
    /// The rights of the token with this digest, or of `caller` if it is empty. `None` stands for no login.
    pub fn of(rights: &'a Rights, section: &Section, digest: &[u8], caller: &Identity) -> Option<Self> {
        let identity = match digest {
            _ if !rights.enabled => {
                section.tokens.get(digest).map(|token| certificate_of(&token.user)).unwrap_or_default()
            }
            [] => caller.clone(),
            _ => certificate_of(&section.tokens.get(digest)?.user),
        };
        Some(Self { access: rights.of(&identity).ok()?, user: identity.user })
    }

    fn to_name(&self, needed: Type, name: &str) -> bool {
        self.access.check_keys(needed, name.as_bytes(), &[]).is_ok()
    }

    fn to_prefix(&self, needed: Type, prefix: &str) -> bool {
        self.access.check_keys(needed, prefix.as_bytes(), &end_of(prefix)).is_ok()
    }

    pub fn to_read(&self, key: &str) -> bool {
        self.to_name(Type::Read, &format!("{KEYS}{key}"))
    }

    pub fn to_service(&self, needed: Type, name: &str) -> bool {
        self.to_prefix(needed, &format!("{REGISTRY}{}/", name.to_lowercase()))
    }

    pub fn allow(&self, command: &Kind, section: &Section) -> bool {
        match command {
            _ if self.access.check_root().is_ok() => true,
            Kind::Txn(txn) => txn.operations.iter().all(|operation| self.allow_operation(operation, section)),
            Kind::CreateSession(_) => true,
            Kind::RenewSession(id) | Kind::DestroySession(id) => self.to_session(id, section),
            Kind::Register(register) => self.allow_registration(register, section),
            Kind::Deregister(Deregister { datacenter, node, service_id, check_id, .. }) => {
                let node = node_name(datacenter, node);
                match service_id.is_empty() && !check_id.is_empty() {
                    true => self.to_check(&node, check_id, section),
                    false => self.to_part(&node, service_id, section),
                }
            }
            Kind::UpdateCheck(update) => {
                let node = node_name(&update.datacenter, &update.node);
                update.result.iter().all(|result| self.to_check(&node, &result.check_id, section))
            }
            Kind::Report(report) => {
                report.node.iter().any(|node| self.to_name(Type::Write, &format!("/quorate/hosts/{}", node.name)))
            }
            Kind::Begin(_) | Kind::AddToken(_) | Kind::RevokeToken(_) => false,
        }
    }

    fn allow_operation(&self, operation: &KeyOperation, section: &Section) -> bool {
        let (needed, name) =
            (if is_read(operation) { Type::Read } else { Type::Write }, [KEYS, &operation.key].concat());
        match operation.verb() {
            Verb::GetTree | Verb::DeleteTree => self.to_prefix(needed, &name),
            Verb::Lock | Verb::Unlock => self.to_name(needed, &name) && self.to_session(&operation.session, section),
            _ => self.to_name(needed, &name),
        }
    }

    fn allow_registration(&self, register: &Register, section: &Section) -> bool {
        let node = register.node.clone().unwrap_or_default();
        let name = node_name(&node.datacenter, &node.name);
        let may_replace = |service_id: &str| self.to_part(&name, service_id, section);
        (register.by_agent || section.node_after(register).is_none() || may_replace(""))
            && register.service.iter().all(|new| self.to_service(Type::Write, &new.name) && may_replace(&new.id))
            && register.checks.iter().all(|new| may_replace(&new.service_id) && self.to_check(&name, &new.id, section))
    }

    fn to_session(&self, id: &str, section: &Section) -> bool {
        section.sessions.get(id).is_none_or(|session| session.owner.is_empty() || session.owner == self.user)
    }

    /// Whether a service of the node may be changed, or the node itself if `service_id` is empty.
    fn to_part(&self, node: &NodeName, service_id: &str, section: &Section) -> bool {
        match service_id {
            "" => self.to_name(Type::Write, &format!("{NODES}{}", node.1)),
            id => section.service(node, id).is_none_or(|service| self.to_service(Type::Write, &service.name)),
        }
    }

    fn to_check(&self, node: &NodeName, id: &str, section: &Section) -> bool {
        section.check(node, id).is_none_or(|check| self.to_part(node, &check.service_id, section))
    }
}
