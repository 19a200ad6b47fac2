//! Makes and reads requests for client certificates of Kubernetes, which takes a certificate's
//! common name for the user and each of its organisations for a group.

use muster_core::model::Person;
use rcgen::{KeyPair, PublicKeyData, SigningKey};
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::FromDer;
use yasna::models::ObjectIdentifier;
use yasna::{DERWriter, Tag};

const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
const ORGANISATION: &[u64] = &[2, 5, 4, 10];
const ECDSA_WITH_SHA256: &[u64] = &[1, 2, 840, 10045, 4, 3, 2];

/// A new key, and a PKCS #10 request for it in DER. The key is P-256, which every client of
/// Kubernetes can use. The request is encoded here because rcgen allows only one organisation.
pub fn new_request(person: &Person) -> Result<(KeyPair, Vec<u8>), rcgen::Error> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let signed_part = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            let version = 0;
            fields.next().write_u8(version);
            write_subject(fields.next(), person);
            fields.next().write_der(&key.subject_public_key_info());
            let no_attributes = |writer: DERWriter| writer.write_set(|_| ());
            fields
                .next()
                .write_tagged_implicit(Tag::context(0), no_attributes);
        });
    });
    let signature = key.sign(&signed_part)?;
    let request = yasna::construct_der(|writer| {
        writer.write_sequence(|fields| {
            fields.next().write_der(&signed_part);
            fields.next().write_sequence(|algorithm| {
                let id = ObjectIdentifier::from_slice(ECDSA_WITH_SHA256);
                algorithm.next().write_oid(&id);
            });
            fields
                .next()
                .write_bitvec_bytes(&signature, signature.len() * 8);
        });
    });
    Ok((key, request))
}

fn write_subject(writer: DERWriter, person: &Person) {
    let groups = person.groups().iter().map(|it| (ORGANISATION, it.as_str()));
    writer.write_sequence(|subject| {
        for (kind, name) in groups.chain([(COMMON_NAME, person.user())]) {
            subject.next().write_set(|part| {
                part.next().write_sequence(|attribute| {
                    let id = ObjectIdentifier::from_slice(kind);
                    attribute.next().write_oid(&id);
                    attribute.next().write_utf8_string(name);
                });
            });
        }
    });
}

/// The user and the groups of a request. Returns `None` unless its own key has signed it, and its
/// subject has one user and nothing else but groups.
pub fn subject_of(request: &[u8]) -> Option<(String, Vec<String>)> {
    let (_, request) = X509CertificationRequest::from_der(request).ok()?;
    request.verify_signature().ok()?;
    let mut user = None;
    let mut groups = Vec::new();
    for attribute in request.certification_request_info.subject.iter_attributes() {
        let name = attribute.as_str().ok()?.to_owned();
        if *attribute.attr_type() == OID_X509_ORGANIZATION_NAME {
            groups.push(name);
        } else if *attribute.attr_type() == OID_X509_COMMON_NAME && user.is_none() {
            user = Some(name);
        } else {
            return None;
        }
    }
    Some((user?, groups))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_request_names_the_user_and_every_group_and_cannot_be_altered() {
        let groups = Vec::from(["dev", "on call", "ops/O=x"].map(str::to_owned));
        let hour = Duration::from_secs(3600);
        let person = Person::new("zoë@example.com".to_owned(), groups.clone(), hour).unwrap();
        let (_, mut request) = new_request(&person).unwrap();
        assert_eq!(
            subject_of(&request),
            Some(("zoë@example.com".to_owned(), groups))
        );

        let place = request.windows(3).position(|it| it == b"dev").unwrap();
        request[place] = b'r';
        assert_eq!(subject_of(&request), None);
    }
}
