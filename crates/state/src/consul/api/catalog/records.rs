//! Nodes and services as responses show them. The shapes beside them say what a filter may select.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::consul::api::filter::Shape::{self, Flag, List, Map, Number, Record, Text};
use crate::proto::consul::{Node, Service};

type Texts = BTreeMap<String, String>;

const TAGS: Shape = List(&Text);
const TEXTS: Shape = Map(&Text);
const ADDRESSES: Shape = Map(&Record(&[("Address", Text), ("Port", Number)]));
const WEIGHTS: Shape = Record(&[("Passing", Number), ("Warning", Number)]);
/// No service has these two, but clients filter by them to leave out proxies.
const PROXY: Shape = Record(&[("DestinationServiceName", Text), ("DestinationServiceID", Text)]);
const CONNECT: Shape = Record(&[("Native", Flag)]);

/// The JSON `{}`.
#[derive(Default, Serialize)]
struct Nothing {}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
struct NoProxy {
    mesh_gateway: Nothing,
    expose: Nothing,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Weights {
    passing: u32,
    warning: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Address<'a> {
    address: &'a str,
    port: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownNode<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    node: &'a str,
    address: &'a str,
    datacenter: &'a str,
    tagged_addresses: &'a Texts,
    meta: &'a Texts,
    create_index: u64,
    modify_index: u64,
}

impl<'a> ShownNode<'a> {
    pub const SHAPE: Shape = Record(&[
        ("ID", Text),
        ("Node", Text),
        ("Address", Text),
        ("Datacenter", Text),
        ("TaggedAddresses", TEXTS),
        ("Meta", TEXTS),
    ]);

    pub fn of(node: &'a Node) -> Self {
        let Node { id, name, address, datacenter, tagged_addresses, meta, .. } = node;
        let (create_index, modify_index) = (node.create_index, node.modify_index);
        Self { id, node: name, address, datacenter, tagged_addresses, meta, create_index, modify_index }
    }
}

/// The fields of a service that both the catalog and the agent show.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ServiceFields<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    service: &'a str,
    tags: &'a [String],
    address: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    tagged_addresses: BTreeMap<&'a str, Address<'a>>,
    meta: &'a Texts,
    port: u32,
    weights: Weights,
    enable_tag_override: bool,
}

impl<'a> ServiceFields<'a> {
    pub const SHAPE: Shape = Record(&[
        ("Kind", Text),
        ("ID", Text),
        ("Service", Text),
        ("Tags", TAGS),
        ("Address", Text),
        ("TaggedAddresses", ADDRESSES),
        ("Meta", TEXTS),
        ("Port", Number),
        ("Weights", WEIGHTS),
        ("EnableTagOverride", Flag),
        ("Proxy", PROXY),
        ("Connect", CONNECT),
    ]);

    pub fn of(service: &'a Service) -> Self {
        let addresses = service.tagged_addresses.iter();
        Self {
            id: &service.id,
            service: &service.name,
            tags: &service.tags,
            address: &service.address,
            tagged_addresses: addresses
                .map(|(tag, at)| (&**tag, Address { address: &at.address, port: at.port }))
                .collect(),
            meta: &service.meta,
            port: service.port,
            weights: Weights { passing: service.passing_weight, warning: service.warning_weight },
            enable_tag_override: service.enable_tag_override,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownService<'a> {
    #[serde(flatten)]
    fields: ServiceFields<'a>,
    proxy: NoProxy,
    connect: Nothing,
    create_index: u64,
    modify_index: u64,
}

impl<'a> ShownService<'a> {
    pub fn of(service: &'a Service) -> Self {
        let (fields, create_index, modify_index) =
            (ServiceFields::of(service), service.create_index, service.modify_index);
        Self { fields, proxy: NoProxy::default(), connect: Nothing {}, create_index, modify_index }
    }
}

/// A service and its node in one record.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct ShownInstance<'a> {
    #[serde(rename = "ID")]
    id: &'a str,
    node: &'a str,
    address: &'a str,
    datacenter: &'a str,
    tagged_addresses: &'a Texts,
    node_meta: &'a Texts,
    service_kind: &'a str,
    #[serde(rename = "ServiceID")]
    service_id: &'a str,
    service_name: &'a str,
    service_tags: &'a [String],
    service_address: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    service_tagged_addresses: BTreeMap<&'a str, Address<'a>>,
    service_weights: Weights,
    service_meta: &'a Texts,
    service_port: u32,
    service_enable_tag_override: bool,
    service_proxy: NoProxy,
    service_connect: Nothing,
    create_index: u64,
    modify_index: u64,
}

impl<'a> ShownInstance<'a> {
    pub const SHAPE: Shape = Record(&[
        ("ID", Text),
        ("Node", Text),
        ("Address", Text),
        ("Datacenter", Text),
        ("TaggedAddresses", TEXTS),
        ("NodeMeta", TEXTS),
        ("ServiceKind", Text),
        ("ServiceID", Text),
        ("ServiceName", Text),
        ("ServiceTags", TAGS),
        ("ServiceAddress", Text),
        ("ServiceTaggedAddresses", ADDRESSES),
        ("ServiceWeights", WEIGHTS),
        ("ServiceMeta", TEXTS),
        ("ServicePort", Number),
        ("ServiceEnableTagOverride", Flag),
        ("ServiceProxy", PROXY),
        ("ServiceConnect", CONNECT),
    ]);

    pub fn of(node: &'a Node, service: &'a Service) -> Self {
        let fields = ServiceFields::of(service);
        Self {
            id: &node.id,
            node: &node.name,
            address: &node.address,
            datacenter: &node.datacenter,
            tagged_addresses: &node.tagged_addresses,
            node_meta: &node.meta,
            service_kind: "",
            service_id: fields.id,
            service_name: fields.service,
            service_tags: fields.tags,
            service_address: fields.address,
            service_tagged_addresses: fields.tagged_addresses,
            service_weights: fields.weights,
            service_meta: fields.meta,
            service_port: fields.port,
            service_enable_tag_override: fields.enable_tag_override,
            service_proxy: NoProxy::default(),
            service_connect: Nothing {},
            create_index: service.create_index,
            modify_index: service.modify_index,
        }
    }
}
