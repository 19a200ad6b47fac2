//! Masks every secret that the coordinator knows. An agent knows only those that it has been sent.

use muster_core::planner::Planner;
use muster_proto::text::with_their_lines;
use muster_proto::v1::Text;
use muster_proto::{PoolToken, Secret};

use crate::control::{Control, Stopped};

#[cfg_attr(test, derive(Default))]
pub struct Masker {
    secrets: Vec<Secret>,
}

impl Masker {
    /// It knows the spec's secrets and those of the secrets file, as they are now.
    pub async fn of(control: &Control) -> Result<Self, Stopped> {
        let of_spec = control.read(|state| {
            let planner = state.planner().into_iter();
            Vec::from_iter(planner.flat_map(Planner::lasting_secrets).cloned())
        });
        let mut secrets = of_spec.await?;
        if let Some(keys) = control.keys.borrow().as_ref() {
            secrets.extend(keys.secrets.private_parts().cloned());
        }
        Ok(Self {
            secrets: with_their_lines(secrets),
        })
    }

    /// Also masks pool tokens, which the coordinator does not keep and knows by their form.
    pub fn mask(&self, text: &str) -> String {
        self.mask_with(text, Vec::new())
    }

    /// Also masks whatever looks like a key or a Kubernetes bootstrap token. That can hit harmless
    /// text too, which is the lesser evil in a file that goes to other people.
    pub fn mask_for_strangers(&self, text: &str) -> String {
        let tokens = words(text, ".")
            .map(|word| word.trim_matches('.'))
            .filter(|word| is_bootstrap_token(word));
        let keys = words(text, "+/").filter(|word| is_encoded_key(word));
        self.mask_with(text, tokens.chain(keys).map(Secret::new).collect())
    }

    fn mask_with(&self, text: &str, mut found: Vec<Secret>) -> String {
        found.extend(pool_tokens(text).map(Secret::new));
        let secrets = Vec::from_iter(self.secrets.iter().chain(&found));
        Text::marking(text, &secrets).masked()
    }
}

/// The runs of letters, digits and these other characters.
fn words<'a>(text: &'a str, others: &'static str) -> impl Iterator<Item = &'a str> {
    text.split(move |c: char| !c.is_ascii_alphanumeric() && !others.contains(c))
}

fn pool_tokens(text: &str) -> impl Iterator<Item = &str> {
    let candidates = words(text, "_-.").filter_map(|word| Some(&word[word.find("muster1_")?..]));
    candidates
        .map(|word| word.trim_end_matches(['_', '-', '.']))
        .filter(|word| word.parse::<PoolToken>().is_ok())
}

/// Six characters, a dot, and sixteen more.
fn is_bootstrap_token(word: &str) -> bool {
    word.split_once('.').is_some_and(|(id, secret)| {
        let mut characters = id.bytes().chain(secret.bytes());
        id.len() == 6
            && secret.len() == 16
            && characters.all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
    })
}

/// Base64 of about the length of a line of PEM, or longer. A hash in hexadecimal has only one case.
fn is_encoded_key(word: &str) -> bool {
    word.len() >= 60
        && word.contains(|c: char| c.is_ascii_uppercase())
        && word.contains(|c: char| c.is_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strangers_see_no_key_or_bootstrap_token_but_still_see_hashes_and_names() {
        let masker = Masker {
            secrets: vec![Secret::new("hunter22")],
        };
        let harmless = format!("sha256:{} worker.example.com", "ab12".repeat(16));
        let key = "aB3/".repeat(16);
        let text = format!("hunter22 --token=abcdef.0123456789abcdef. key: {key} {harmless}");
        assert_eq!(
            masker.mask_for_strangers(&text),
            format!("<secret> --token=<secret>. key: <secret> {harmless}")
        );
        assert_eq!(masker.mask(&text), text.replace("hunter22", "<secret>"));
    }
}
