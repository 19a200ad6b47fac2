//! TCP relays on loopback: one that can go silent, and one that leads into a lab's network.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

pub struct Relay {
    pub address: SocketAddr,
    flags: Arc<Flags>,
}

#[derive(Default)]
struct Flags {
    is_silent: AtomicBool,
    has_ended: AtomicBool,
    passed_bytes: AtomicU64,
}

impl Relay {
    pub fn to(target: &str) -> Self {
        let target = target.to_owned();
        Self::serving(move |near, flags| {
            let Ok(far) = TcpStream::connect(&target) else {
                return;
            };
            std::thread::scope(|scope| {
                scope.spawn(|| pass(&near, &far, flags));
                pass(&far, &near, flags);
            });
        })
    }

    /// Runs a command for each connection, with that connection as its input and output.
    pub fn through(command: impl Fn() -> Command + Send + Sync + 'static) -> Self {
        Self::serving(move |near, _| {
            let input = OwnedFd::from(near.try_clone().unwrap());
            let output = OwnedFd::from(near);
            command().stdin(input).stdout(output).status().unwrap();
        })
    }

    fn serving(serve: impl Fn(TcpStream, &Flags) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            address: listener.local_addr().unwrap(),
            flags: Arc::default(),
        };
        let flags = relay.flags.clone();
        std::thread::spawn(move || {
            std::thread::scope(|scope| {
                for connection in listener.incoming().flatten() {
                    if flags.has_ended.load(Ordering::SeqCst) {
                        break;
                    }
                    scope.spawn(|| serve(connection, &flags));
                }
            });
        });
        relay
    }

    /// What a relay of [`Relay::to`] has passed on so far, in both directions.
    pub fn passed_bytes(&self) -> u64 {
        self.flags.passed_bytes.load(Ordering::SeqCst)
    }

    /// While a relay of [`Relay::to`] is silent, its connections stay open and pass no bytes.
    pub fn set_silent(&self, is_silent: bool) {
        self.flags.is_silent.store(is_silent, Ordering::SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.flags.has_ended.store(true, Ordering::SeqCst);
        self.set_silent(false);
        // This wakes the thread that accepts connections.
        let _ = TcpStream::connect(self.address);
    }
}

fn pass(mut from: &TcpStream, mut to: &TcpStream, flags: &Flags) {
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        while flags.is_silent.load(Ordering::SeqCst) {
            std::thread::sleep(Duration::from_millis(20));
        }
        flags
            .passed_bytes
            .fetch_add(length as u64, Ordering::SeqCst);
        if to.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Both);
}
