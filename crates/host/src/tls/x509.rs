//! Parses the few fields of certificates and revocation lists that rustls does not expose. Nothing is verified here.

use std::net::IpAddr;

use der::asn1::{AnyRef, BitStringRef, IntRef, ObjectIdentifier};
use der::oid::db::{rfc4519, rfc5280};
use der::{Decode, Encode, Sequence, Tag, Tagged};
use x509_cert::attr::AttributeTypeAndValue;
use x509_cert::certificate::{CertificateInner, Raw, Version};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAltName};
use x509_cert::ext::{Extension, Extensions};
use x509_cert::name::Name;
use x509_cert::spki::{AlgorithmIdentifierRef, SubjectPublicKeyInfoRef};
use x509_cert::time::Time;

const PURPOSES: [(ObjectIdentifier, Purpose); 2] =
    [(rfc5280::ID_KP_SERVER_AUTH, Purpose::Server), (rfc5280::ID_KP_CLIENT_AUTH, Purpose::Client)];
const KEYWORDS: [(ObjectIdentifier, &str); 9] = [
    (rfc4519::CN, "CN"),
    (rfc4519::C, "C"),
    (rfc4519::L, "L"),
    (rfc4519::ST, "ST"),
    (rfc4519::STREET, "STREET"),
    (rfc4519::O, "O"),
    (rfc4519::OU, "OU"),
    (rfc4519::UID, "UID"),
    (rfc4519::DC, "DC"),
];

/// An extended key usage: authenticating a server or a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Server,
    Client,
}

/// The fields of an X.509 certificate that Quorate reads.
pub struct Certificate {
    pub serial: Vec<u8>,
    pub common_name: String,
    /// The subject in the form of RFC 2253, which is how ZooKeeper's ACLs name it.
    pub subject: String,
    /// The start of the validity period, in seconds since 1970.
    pub not_before: i64,
    /// The end of the validity period, in seconds since 1970.
    pub not_after: i64,
    pub dns_names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub is_version_1: bool,
    pub is_self_issued: bool,
    pub is_ca: bool,
    /// How many CAs may follow this one in a chain.
    /// This, `signs_certificates` and `purposes` are `None` if the certificate sets no such limit.
    pub path_length: Option<u64>,
    pub signs_certificates: Option<bool>,
    pub purposes: Option<Vec<Purpose>>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> der::Result<Self> {
        let fields = CertificateInner::<Raw>::from_der(der)?.tbs_certificate;
        let extensions = fields.extensions.as_deref().unwrap_or_default();
        let names = extension::<SubjectAltName>(extensions)?.map_or_else(Vec::new, |names| names.0);
        let (constraints, usage) = (extension::<BasicConstraints>(extensions)?, extension::<KeyUsage>(extensions)?);
        let seconds = |time: Time| time.to_unix_duration().as_secs() as i64;
        Ok(Self {
            serial: fields.serial_number.as_bytes().to_vec(),
            common_name: common_name(&fields.subject),
            subject: subject_text(&fields.subject),
            not_before: seconds(fields.validity.not_before),
            not_after: seconds(fields.validity.not_after),
            dns_names: names.iter().filter_map(dns_name).collect(),
            addresses: names.iter().filter_map(address).collect(),
            is_version_1: fields.version == Version::V1,
            is_self_issued: fields.subject == fields.issuer,
            is_ca: constraints.as_ref().is_some_and(|constraints| constraints.ca),
            path_length: constraints.and_then(|constraints| constraints.path_len_constraint).map(u64::from),
            signs_certificates: usage.map(|usage| usage.key_cert_sign()),
            purposes: extension::<ExtendedKeyUsage>(extensions)?.map(|named| purposes(&named.0)),
        })
    }
}

fn extension<'a, T: Decode<'a> + der::oid::AssociatedOid>(extensions: &'a [Extension]) -> der::Result<Option<T>> {
    let found = extensions.iter().rfind(|extension| extension.extn_id == T::OID);
    found.map(|extension| T::from_der(extension.extn_value.as_bytes())).transpose()
}

fn purposes(named: &[ObjectIdentifier]) -> Vec<Purpose> {
    let has = |wanted| named.contains(wanted) || named.contains(&rfc5280::ANY_EXTENDED_KEY_USAGE);
    PURPOSES.iter().filter(|(id, _)| has(id)).map(|&(_, purpose)| purpose).collect()
}

fn dns_name(name: &GeneralName) -> Option<String> {
    if let GeneralName::DnsName(name) = name { Some(name.as_str().to_ascii_lowercase()) } else { None }
}

fn address(name: &GeneralName) -> Option<IpAddr> {
    let GeneralName::IpAddress(octets) = name else { return None };
    let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
    Some(v4.or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from)).ok()?.to_canonical())
}

/// The subject's common name, or the last of several, as in etcd.
/// A name that is not UTF-8 is returned as empty, since a lossy conversion could make two names equal.
fn common_name(subject: &Name) -> String {
    let last = subject.0.iter().flat_map(|part| part.0.iter()).rfind(|attribute| attribute.oid == rfc4519::CN);
    last.and_then(|attribute| str::from_utf8(attribute.value.value()).ok()).unwrap_or_default().to_owned()
}

/// Formats a subject by RFC 2253. `x509_cert` writes RFC 4514, whose keywords and escapes differ from
/// those in ZooKeeper's ACLs.
fn subject_text(subject: &Name) -> String {
    let parts = subject.0.iter().rev().map(|part| Vec::from_iter(part.0.iter().map(attribute_text)).join("+"));
    Vec::from_iter(parts).join(",")
}

/// Formats one attribute of a subject. Its value is given in hex if it has no keyword, or is not text.
fn attribute_text(AttributeTypeAndValue { oid, value }: &AttributeTypeAndValue) -> String {
    let keyword = KEYWORDS.iter().find(|(known, _)| oid == known).map(|&(_, keyword)| keyword);
    let text = str::from_utf8(value.value()).ok().filter(|_| value.tag() != Tag::BmpString);
    let Some((keyword, text)) = keyword.zip(text) else {
        let hex: String = value.to_der().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
        return format!("{}=#{hex}", keyword.map_or_else(|| oid.to_string(), str::to_owned));
    };
    let inner = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let escaped = text.char_indices().flat_map(|(at, character)| {
        (",=+<>#;\"\\".contains(character) || !inner.contains(&at)).then_some('\\').into_iter().chain([character])
    });
    format!("{keyword}={}", String::from_iter(escaped))
}

/// `CertificateList` of RFC 5280. The type in `x509_cert` and rustls both refuse version 1, which
/// `openssl ca -gencrl` can write.
#[derive(Sequence)]
struct RevocationList<'a> {
    fields: RevocationListFields<'a>,
    algorithm: AlgorithmIdentifierRef<'a>,
    signature: BitStringRef<'a>,
}

#[derive(Sequence)]
struct RevocationListFields<'a> {
    version: Option<u8>,
    algorithm: AlgorithmIdentifierRef<'a>,
    issuer: AnyRef<'a>,
    this_update: Time,
    next_update: Option<Time>,
    revoked: Option<Vec<Revoked<'a>>>,
    #[asn1(context_specific = "0", tag_mode = "EXPLICIT", optional = "true")]
    extensions: Option<Extensions>,
}

#[derive(Sequence)]
struct Revoked<'a> {
    serial: IntRef<'a>,
    at: Time,
    extensions: Option<Extensions>,
}

pub fn revoked_serials(der: &[u8]) -> der::Result<Vec<Vec<u8>>> {
    let revoked = RevocationList::from_der(der)?.fields.revoked.unwrap_or_default();
    Ok(revoked.iter().map(|entry| entry.serial.as_bytes().to_vec()).collect())
}

/// The bare key in a `SubjectPublicKeyInfo`.
pub fn public_key(info: &[u8]) -> der::Result<&[u8]> {
    Ok(SubjectPublicKeyInfoRef::from_der(info)?.subject_public_key.raw_bytes())
}
