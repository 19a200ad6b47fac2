//! Join tokens: a password, which the secure form puts behind the hash of the cluster's CA.

use muster_proto::{Digest, Secret};

use crate::distro::Target;
use crate::model::{ClusterCa, Inputs, JoinSecrets};
use crate::spec::{Problem, Spec};

const SECURE: &str = "K10";

/// The hash of the file's very bytes, or for a chain, of its root.
pub fn ca_hash(pem: &str) -> Digest {
    match pem::parse_many(pem).unwrap_or_default()[..] {
        [_, .., ref root] => Digest::of(root.contents()),
        _ => Digest::of(pem),
    }
}

/// The hash in a token of the secure form.
pub fn pinned(token: &Secret) -> Option<Digest> {
    token
        .expose()
        .trim()
        .strip_prefix(SECURE)?
        .split_once("::")?
        .0
        .parse()
        .ok()
}

/// `None` for a malformed token.
pub fn password(token: &Secret) -> Option<Secret> {
    let text = token.expose().trim();
    let Some(secure) = text.strip_prefix(SECURE) else {
        return Some(Secret::new(text));
    };
    let (_, login) = secure
        .split_once("::")
        .filter(|(hash, _)| hash.is_empty() || hash.parse::<Digest>().is_ok())?;
    let password = if is_bootstrap_token(login) {
        login
    } else {
        login.split_once(':')?.1
    };
    (!password.is_empty()).then(|| Secret::new(password))
}

fn is_bootstrap_token(text: &str) -> bool {
    let is_part = |part: &str, length| {
        part.len() == length
            && part
                .bytes()
                .all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
    };
    text.split_once('.')
        .is_some_and(|(id, secret)| is_part(id, 6) && is_part(secret, 16))
}

/// Until there is a CA only the short form exists, which trusts any server. Nobody joins by it,
/// unless an operator starts the nodes by hand.
pub fn for_joining(ca: Option<&ClusterCa>, user: &str, password: &Secret) -> String {
    ca.map_or_else(
        || password.expose().to_owned(),
        |ca| format!("{SECURE}{}::{user}:{}", ca_hash(&ca.pem), password.expose()),
    )
}

/// The secret that a key of the spec names.
pub fn given<'a>(inputs: &'a Inputs, name: Option<&String>) -> Option<&'a Secret> {
    inputs.secrets.get(name?).map(|value| &value.0)
}

/// The passwords of servers and of workers. They are the spec's, or else those of the secrets file.
pub fn passwords(target: &Target) -> (Secret, Secret) {
    let spec = target.place.spec;
    let inputs = target.scope.inputs;
    (
        server_password(spec, inputs, target.secrets),
        agent_password(spec, inputs, target.secrets),
    )
}

pub fn server_password(spec: &Spec, inputs: &Inputs, secrets: &JoinSecrets) -> Secret {
    given(inputs, spec.kubernetes.token.as_ref())
        .and_then(password)
        .unwrap_or_else(|| secrets.server_token.clone())
}

pub fn agent_password(spec: &Spec, inputs: &Inputs, secrets: &JoinSecrets) -> Secret {
    given(inputs, spec.kubernetes.agent_token.as_ref())
        .and_then(password)
        .unwrap_or_else(|| secrets.agent_token.clone())
}

pub fn check(spec: &Spec, inputs: &Inputs) -> Vec<Problem> {
    let kubernetes = &spec.kubernetes;
    let problem = |(key, name): (&str, &Option<String>)| {
        let token = given(inputs, name.as_ref())?;
        let message = match password(token) {
            None => {
                "the secret begins with K10, and is not K10HASH::USER:PASSWORD; copy the whole token"
            }
            Some(password) if password.expose().contains(char::is_control) => {
                "the secret has more than one line; give only the token"
            }
            Some(password)
                if kubernetes.join.is_none()
                    && (is_bootstrap_token(password.expose())
                        || password.expose().starts_with(SECURE)) =>
            {
                "a server refuses a password that looks like a bootstrap token, or begins with K10; choose another"
            }
            found
                if key == "agent-token"
                    && found == given(inputs, kubernetes.token.as_ref()).and_then(password) =>
            {
                "with the servers' token every worker would be cluster admin; give it another value"
            }
            Some(_) => return None,
        };
        Some(Problem::error(&["kubernetes", key], message))
    };
    [
        ("token", &kubernetes.token),
        ("agent-token", &kubernetes.agent_token),
    ]
    .into_iter()
    .filter_map(problem)
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_a_token_gives_its_password() {
        let hash = Digest::of("ca");
        let read =
            |text: String| password(&Secret::new(text)).map(|found| found.expose().to_owned());
        assert_eq!(read(" pass:word\r\n".into()).unwrap(), "pass:word");
        assert_eq!(
            read(format!("K10{hash}::server:pass:word")).unwrap(),
            "pass:word"
        );
        assert_eq!(
            read(format!("K10{hash}::abcdef.0123456789abcdef")).unwrap(),
            "abcdef.0123456789abcdef"
        );
        assert_eq!(
            [
                read("K10abc::server:a".into()),
                read(format!("K10{hash}::server:"))
            ],
            [None, None]
        );
        assert_eq!(
            pinned(&Secret::new(format!("K10{hash}::node:a"))),
            Some(hash)
        );
    }

    #[test]
    fn one_certificate_is_hashed_as_text_and_a_chain_by_its_root() {
        let block = |bytes: &[u8]| pem::encode(&pem::Pem::new("CERTIFICATE", bytes));
        assert_eq!(ca_hash(&block(b"ca")), Digest::of(block(b"ca")));
        assert_eq!(
            ca_hash(&(block(b"ca") + &block(b"root"))),
            Digest::of("root")
        );
    }
}
