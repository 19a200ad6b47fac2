//! Drives the real programs: on loopback under `--root` folders, or on the lab's machines.

#![allow(clippy::unwrap_used, reason = "test support: a panic is the failure")]

pub mod browser;
pub mod calls;
pub mod etcd_server;
pub mod example;
pub mod hardware;
pub mod lab;
pub mod loopback;
pub mod postgres;
pub mod programs;
pub mod relay;
pub mod release;
pub mod s3;
pub mod web;

use std::time::{Duration, Instant};

use serde_json::Value;

/// Waits for a condition. `Err` describes how things stand, and is shown if time runs out.
pub fn until<T>(limit: Duration, mut condition: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match condition() {
            Ok(value) => return value,
            Err(state) if started.elapsed() > limit => {
                panic!("still not so after {limit:?}: {state}")
            }
            Err(_) => std::thread::sleep(
                (started.elapsed() / 20).clamp(Duration::from_millis(20), Duration::from_secs(1)),
            ),
        }
    }
}

/// The first node of this name and phase in `muster status -o json`, whose reason holds `words`.
pub fn find_node(status: &Value, name: &str, phase: &str, words: &str) -> Result<Value, String> {
    let wanted = |node: &&Value| {
        node["name"] == name
            && node["phase"] == phase
            && node["reason"].as_str().unwrap().contains(words)
    };
    status["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .find(wanted)
        .cloned()
        .ok_or_else(|| format!("no {name} {phase} with {words:?} in {status:#}"))
}
