//! Versions, URLs, labels and taints, checked as their readers would check them.

use std::{fmt, str::FromStr};

use muster_proto::name::is_dns_name;
use muster_proto::{CoordinatorAddress, Host, serde_as_string};

/// An exact release: `v1.35.7+rke2r1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
    pub pre_release: Option<String>,
    pub build: Option<String>,
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        fn split_off(text: &str, mark: char) -> Option<(&str, Option<String>)> {
            let Some((head, tail)) = text.split_once(mark) else {
                return Some((text, None));
            };
            let plain =
                !tail.is_empty() && tail.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'.');
            plain.then(|| (head, Some(tail.to_owned())))
        }
        let parse = || {
            let (rest, build) = split_off(text.strip_prefix('v').unwrap_or(text), '+')?;
            let (numbers, pre_release) = split_off(rest, '-')?;
            let numbers: Vec<u32> = numbers
                .split('.')
                .map(|number| number.parse().ok())
                .collect::<Option<_>>()?;
            let [major, minor, patch] = numbers[..] else {
                return None;
            };
            Some(Self {
                major,
                minor,
                patch,
                pre_release,
                build,
            })
        };
        parse().ok_or_else(|| {
            format!(
                "{text:?} is not an exact release: write it in full, like v1.34.3 or v1.35.7+rke2r1"
            )
        })
    }
}

impl Version {
    /// Why a cluster of this release cannot go to `wanted`.
    pub fn why_not_to(&self, wanted: &Self) -> Option<String> {
        if self.order() > wanted.order() {
            Some(format!(
                "the cluster runs {self}, and Kubernetes cannot be downgraded to {wanted}; put the newer version back"
            ))
        } else if (self.major, self.minor + 1) < (wanted.major, wanted.minor) {
            Some(format!(
                "the cluster runs {self}, and {wanted} would skip a minor version; upgrade to v{}.{} first",
                self.major,
                self.minor + 1
            ))
        } else {
            None
        }
    }

    /// Sorts releases by age, with rke2r9 before rke2r10.
    pub(crate) fn order(&self) -> impl Ord {
        let natural = |text: &Option<String>| text.clone().map(|text| (text.len(), text));
        (
            self.major,
            self.minor,
            self.patch,
            self.pre_release.is_none(),
            natural(&self.pre_release),
            natural(&self.build),
        )
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v{}.{}.{}", self.major, self.minor, self.patch)?;
        if let Some(pre_release) = &self.pre_release {
            write!(f, "-{pre_release}")?;
        }
        if let Some(build) = &self.build {
            write!(f, "+{build}")?;
        }
        Ok(())
    }
}

/// An HTTP or HTTPS URL without credentials, which would show in plans and errors.
#[derive(Clone, Debug, PartialEq)]
pub struct Url(String);

impl FromStr for Url {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let rest = text
            .strip_prefix("https://")
            .or(text.strip_prefix("http://"));
        match rest.and_then(|rest| rest.split('/').next()) {
            Some(host) if host.contains('@') => {
                Err("a password in this URL would show in errors; take it out")
            }
            Some(host) if !host.is_empty() && text.bytes().all(|b| b.is_ascii_graphic()) => {
                Ok(Self(text.trim_end_matches('/').to_owned()))
            }
            _ => Err("write a URL that begins with https:// or http://, without spaces"),
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Where another cluster takes new nodes.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinUrl {
    pub host: Host,
    pub port: u16,
}

impl FromStr for JoinUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = text
            .trim()
            .trim_end_matches('/')
            .strip_prefix("https://")
            .filter(|rest| rest.parse::<Host>().is_err());
        let address = authority.and_then(|authority| authority.parse().ok());
        address
            .map(|CoordinatorAddress { host, port }| Self { host, port })
            .ok_or("write https://HOST:9345 for RKE2, or https://HOST:6443 for k3s")
    }
}

impl fmt::Display for JoinUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.host.with_port(self.port))
    }
}

const WORD_RULE: &str =
    "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

fn is_label_word(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LabelKey(String);

impl LabelKey {
    /// A kubelet refuses to start with any other label of Kubernetes's own namespaces.
    pub fn kubelet_may_set(&self) -> bool {
        const ALLOWED: [&str; 10] = [
            "kubernetes.io/hostname",
            "kubernetes.io/arch",
            "kubernetes.io/os",
            "topology.kubernetes.io/region",
            "topology.kubernetes.io/zone",
            "beta.kubernetes.io/arch",
            "beta.kubernetes.io/os",
            "beta.kubernetes.io/instance-type",
            "failure-domain.beta.kubernetes.io/region",
            "failure-domain.beta.kubernetes.io/zone",
        ];
        let prefix = self.0.split_once('/').map_or("", |(prefix, _)| prefix);
        let under = |domain: &str| {
            prefix
                .strip_suffix(domain)
                .is_some_and(|sub| sub.is_empty() || sub.ends_with('.'))
        };
        !(under("kubernetes.io") || under("k8s.io"))
            || under("kubelet.kubernetes.io")
            || under("node.kubernetes.io")
            || ALLOWED.contains(&self.0.as_str())
    }
}

impl FromStr for LabelKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once('/') {
            Some((prefix, name)) if is_dns_name(prefix) && is_label_word(name) => {
                Ok(Self(text.to_owned()))
            }
            None if is_label_word(text) => Ok(Self(text.to_owned())),
            _ => Err(format!(
                "{text:?} is not a valid key: use an optional DNS name and '/', then {WORD_RULE}"
            )),
        }
    }
}

impl fmt::Display for LabelKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LabelValue(String);

impl FromStr for LabelValue {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let valid = text.is_empty() || is_label_word(text);
        valid
            .then(|| Self(text.to_owned()))
            .ok_or_else(|| format!("{text:?} is not a valid value: use {WORD_RULE}"))
    }
}

impl fmt::Display for LabelValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: LabelKey,
    pub value: LabelValue,
    pub effect: &'static str,
}

impl FromStr for Taint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
        let (pair, effect) = text
            .rsplit_once(':')
            .and_then(|(pair, effect)| {
                Some((pair, EFFECTS.into_iter().find(|known| *known == effect)?))
            })
            .ok_or_else(|| {
                format!(
                    "{text:?} is not a taint: write KEY=VALUE:EFFECT, with one of {}",
                    EFFECTS.join(", ")
                )
            })?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        Ok(Self {
            key: key.parse()?,
            value: value.parse()?,
            effect,
        })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.0.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}

serde_as_string!(Version);
serde_as_string!(Url);
serde_as_string!(JoinUrl);
serde_as_string!(LabelKey);
serde_as_string!(LabelValue);
serde_as_string!(Taint);
