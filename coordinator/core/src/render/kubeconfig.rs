//! Makes an operator's kubeconfig from a server's own.

use muster_proto::{Host, Secret};
use serde_json::{Value, json};

use super::{API_PORT, settings};

/// Only the three certificate fields are taken over. A kubeconfig can name programs to run, and
/// what a node sends must not run on an operator's machine.
///
/// With `builtin_name`, the certificate is checked for a name that every API server has, for a
/// `host` that was added to the spec after the certificate was made.
pub fn for_operator(
    admin: &Secret,
    cluster: &str,
    host: &Host,
    builtin_name: bool,
) -> Option<Secret> {
    let admin: Value = serde_saphyr::from_str(admin.expose()).ok()?;
    let field = |pointer| admin.pointer(pointer)?.as_str();
    let ca = field("/clusters/0/cluster/certificate-authority-data")?;
    let server = server(ca, host, builtin_name);
    let user = json!({
        "client-certificate-data": field("/users/0/user/client-certificate-data")?,
        "client-key-data": field("/users/0/user/client-key-data")?,
    });
    Some(Secret::new(document(
        cluster,
        &server,
        &format!("{cluster}-admin"),
        &user,
    )))
}

/// One person's kubeconfig, to which only the private key has to be added. `signed` has two lines
/// of Base64: the API's CA, and the certificate.
pub(crate) fn for_person(
    signed: &Secret,
    user: &str,
    cluster: &str,
    host: &Host,
    builtin_name: bool,
) -> Option<Secret> {
    let [ca, certificate] = Vec::from_iter(signed.expose().split_whitespace())[..] else {
        return None;
    };
    let server = server(ca, host, builtin_name);
    let credential = json!({"client-certificate-data": certificate});
    // With a context of its own, it can be in one file with the admin's and other people's.
    let name = format!("{user}@{cluster}");
    let text = with_context(&name, cluster, &server, &name, &credential);
    Some(Secret::new(text))
}

fn server(ca: &str, host: &Host, builtin_name: bool) -> Value {
    let mut server = json!({
        "server": format!("https://{}", host.with_port(API_PORT)),
        "certificate-authority-data": ca,
    });
    if builtin_name {
        server["tls-server-name"] = json!("kubernetes");
    }
    server
}

/// A kubeconfig with one cluster, one user and one context, which is named after the cluster.
pub fn document(cluster_name: &str, cluster: &Value, user_name: &str, user: &Value) -> String {
    with_context(cluster_name, cluster_name, cluster, user_name, user)
}

fn with_context(
    context_name: &str,
    cluster_name: &str,
    cluster: &Value,
    user_name: &str,
    user: &Value,
) -> String {
    settings::yaml(&json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": cluster_name, "cluster": cluster}],
        "users": [{"name": user_name, "user": user}],
        "contexts": [{"name": context_name, "context": {"cluster": cluster_name, "user": user_name}}],
        "current-context": context_name,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_cannot_make_an_operator_run_a_program() {
        let admin = "clusters: [{cluster: {certificate-authority-data: CA, server: 'https://10.0.0.1:6443'}}]\n\
                     users: [{user: {client-certificate-data: CRT, client-key-data: KEY, exec: {command: evil}}}]";
        let made = for_operator(
            &Secret::new(admin),
            "training",
            &"fd00::1".parse().unwrap(),
            false,
        )
        .unwrap();
        assert!(made.expose().contains("https://[fd00::1]:6443") && made.expose().contains("KEY"));
        assert!(!made.expose().contains("evil") && !made.expose().contains("10.0.0.1"));
    }
}
