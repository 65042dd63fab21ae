//! Reads the few fields of certificates and revocation lists that rustls does not show. It verifies nothing.

use std::net::IpAddr;

use yasna::models::{ObjectIdentifier, TaggedDerValue};
use yasna::tags::{TAG_BMPSTRING, TAG_INTEGER, TAG_SEQUENCE, TAG_UTCTIME};
use yasna::{ASN1Result, BERReader, Tag};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const KEY_USAGE: &[u64] = &[2, 5, 29, 15];
const ALTERNATIVE_NAMES: &[u64] = &[2, 5, 29, 17];
const BASIC_CONSTRAINTS: &[u64] = &[2, 5, 29, 19];
const EXTENDED_KEY_USAGE: &[u64] = &[2, 5, 29, 37];
const ANY_PURPOSE: &[u64] = &[2, 5, 29, 37, 0];
const PURPOSES: [(&[u64], Purpose); 2] =
    [(&[1, 3, 6, 1, 5, 5, 7, 3, 1], Purpose::Server), (&[1, 3, 6, 1, 5, 5, 7, 3, 2], Purpose::Client)];
/// In the first byte of a key usage.
const KEY_CERT_SIGN: u8 = 0x04;

const KEYWORDS: [(&[u64], &str); 9] = [
    (COMMON_NAME, "CN"),
    (&[2, 5, 4, 6], "C"),
    (&[2, 5, 4, 7], "L"),
    (&[2, 5, 4, 8], "ST"),
    (&[2, 5, 4, 9], "STREET"),
    (&[2, 5, 4, 10], "O"),
    (&[2, 5, 4, 11], "OU"),
    (&[0, 9, 2342, 19_200_300, 100, 1, 1], "UID"),
    (&[0, 9, 2342, 19_200_300, 100, 1, 25], "DC"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Server,
    Client,
}

#[derive(Default)]
pub struct Certificate {
    pub serial: Vec<u8>,
    pub common_name: String,
    /// As RFC 2253 writes it, which is how ZooKeeper's ACLs name it.
    pub subject: String,
    /// In seconds since 1970.
    pub not_before: i64,
    pub not_after: i64,
    pub dns_names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub is_version_1: bool,
    pub is_self_issued: bool,
    pub is_ca: bool,
    /// These three are `None` where the certificate sets no limit.
    pub path_length: Option<u64>,
    pub signs_certificates: Option<bool>,
    pub purposes: Option<Vec<Purpose>>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> ASN1Result<Self> {
        let mut found = Self::default();
        yasna::parse_der(&signed_part(der)?, |reader| {
            reader.read_sequence(|fields| {
                let version = fields.read_optional(|field| field.read_tagged(Tag::context(0), |it| it.read_u8()))?;
                found.is_version_1 = version.unwrap_or(0) == 0;
                found.serial = fields.next().read_tagged_der()?.value().to_vec();
                let (_algorithm, issuer) = (fields.next().read_der()?, fields.next().read_der()?);
                (found.not_before, found.not_after) =
                    fields.next().read_sequence(|times| Ok((read_time(times.next())?, read_time(times.next())?)))?;
                let subject = fields.next().read_der()?;
                found.is_self_issued = subject == issuer;
                yasna::parse_ber(&subject, |subject| found.read_subject(subject))?;
                while let Some(field) = fields.read_optional(|field| field.read_tagged_der())? {
                    if field.tag() == Tag::context(3) {
                        yasna::parse_der(field.value(), |list| {
                            list.read_sequence_of(|each| found.read_extension(each))
                        })?;
                    }
                }
                Ok(())
            })
        })?;
        Ok(found)
    }

    /// Of several common names the last one counts, as in etcd.
    fn read_subject(&mut self, subject: BERReader<'_, '_>) -> ASN1Result<()> {
        let mut parts = Vec::new();
        subject.read_sequence_of(|part| {
            let attributes = part.collect_set_of(|attribute| {
                attribute.read_sequence(|pair| {
                    let (kind, value) = (pair.next().read_oid()?, pair.next().read_tagged_der()?);
                    if kind.components().as_slice() == COMMON_NAME {
                        // A lossy reading could make two names one.
                        self.common_name = String::from_utf8(value.value().to_vec()).unwrap_or_default();
                    }
                    Ok(attribute_text(&kind, &value))
                })
            });
            attributes.map(|attributes| parts.insert(0, attributes.join("+")))
        })?;
        self.subject = parts.join(",");
        Ok(())
    }

    fn read_extension(&mut self, extension: BERReader<'_, '_>) -> ASN1Result<()> {
        let (kind, value) = extension.read_sequence(|fields| {
            let kind = fields.next().read_oid()?;
            fields.read_optional(|critical| critical.read_bool())?;
            Ok((kind, fields.next().read_bytes()?))
        })?;
        match kind.components().as_slice() {
            ALTERNATIVE_NAMES => items(&value)?.iter().for_each(|name| self.note_name(name)),
            BASIC_CONSTRAINTS => yasna::parse_ber(&value, |constraints| {
                constraints.read_sequence(|fields| {
                    self.is_ca = fields.read_optional(|flag| flag.read_bool())?.unwrap_or(false);
                    self.path_length = fields.read_optional(|length| length.read_u64())?;
                    Ok(())
                })
            })?,
            KEY_USAGE => {
                let (bits, _) = yasna::parse_ber(&value, |bits| bits.read_bitvec_bytes())?;
                self.signs_certificates = Some(bits.first().is_some_and(|bits| bits & KEY_CERT_SIGN != 0));
            }
            EXTENDED_KEY_USAGE => {
                let named = yasna::parse_der(&value, |list| list.collect_sequence_of(|each| each.read_oid()))?;
                let has = |wanted| named.iter().any(|each| [wanted, ANY_PURPOSE].contains(&&each.components()[..]));
                self.purposes = Some(PURPOSES.iter().filter(|(id, _)| has(*id)).map(|&(_, purpose)| purpose).collect());
            }
            _ => {}
        }
        Ok(())
    }

    fn note_name(&mut self, name: &TaggedDerValue) {
        if name.tag() == Tag::context(2) {
            self.dns_names.push(String::from_utf8_lossy(name.value()).to_ascii_lowercase());
        } else if name.tag() == Tag::context(7) {
            let v4 = <[u8; 4]>::try_from(name.value()).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(name.value()).map(IpAddr::from));
            self.addresses.extend(address.ok().map(|address| address.to_canonical()));
        }
    }
}

/// What has no keyword, or is no text, is given in hex.
fn attribute_text(kind: &ObjectIdentifier, value: &TaggedDerValue) -> String {
    let keyword = KEYWORDS.iter().find(|(known, _)| kind.components() == known).map(|&(_, keyword)| keyword);
    let text = str::from_utf8(value.value()).ok().filter(|_| value.tag() != TAG_BMPSTRING);
    let Some((keyword, text)) = keyword.zip(text) else {
        let der = yasna::construct_der(|writer| writer.write_tagged_der(value));
        let hex: String = der.iter().map(|byte| format!("{byte:02x}")).collect();
        return format!("{}=#{hex}", keyword.map_or_else(|| kind.to_string(), str::to_owned));
    };
    let inner = text.len() - text.trim_start_matches(' ').len()..text.trim_end_matches(' ').len();
    let escaped = text.char_indices().flat_map(|(at, character)| {
        (",=+<>#;\"\\".contains(character) || !inner.contains(&at)).then_some('\\').into_iter().chain([character])
    });
    format!("{keyword}={}", String::from_iter(escaped))
}

/// It reads lists of version 1 too, which `openssl ca -gencrl` can write and rustls refuses.
pub fn revoked_serials(der: &[u8]) -> ASN1Result<Vec<Vec<u8>>> {
    let mut serials = Vec::new();
    yasna::parse_der(&signed_part(der)?, |reader| {
        reader.read_sequence(|fields| {
            fields.read_optional(|version| version.read_u8())?;
            let (_algorithm, _issuer) = (fields.next().read_der()?, fields.next().read_der()?);
            read_time(fields.next())?;
            while let Some(field) = fields.read_optional(|field| field.read_der())? {
                if yasna::parse_der(&field, |field| field.read_tagged_der())?.tag() == TAG_SEQUENCE {
                    for entry in yasna::parse_der(&field, |list| list.collect_sequence_of(|entry| entry.read_der()))? {
                        let serial = items(&entry)?.into_iter().find(|item| item.tag() == TAG_INTEGER);
                        serials.extend(serial.map(|serial| serial.value().to_vec()));
                    }
                }
            }
            Ok(())
        })
    })?;
    Ok(serials)
}

fn items(sequence: &[u8]) -> ASN1Result<Vec<TaggedDerValue>> {
    yasna::parse_der(sequence, |reader| reader.collect_sequence_of(|item| item.read_tagged_der()))
}

fn signed_part(der: &[u8]) -> ASN1Result<Vec<u8>> {
    yasna::parse_der(der, |reader| {
        reader.read_sequence(|parts| {
            let (signed, _algorithm, _signature) =
                (parts.next().read_der()?, parts.next().read_der()?, parts.next().read_der()?);
            Ok(signed)
        })
    })
}

fn read_time(reader: BERReader<'_, '_>) -> ASN1Result<i64> {
    if reader.lookahead_tag()? == TAG_UTCTIME {
        Ok(reader.read_utctime()?.datetime().unix_timestamp())
    } else {
        Ok(reader.read_generalized_time()?.datetime().unix_timestamp())
    }
}
