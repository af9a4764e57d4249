//! A store with just the requests of the boot storm, and one fault for bench to find.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

use muster_wire::Limits;
use muster_wire::pytorch::{Decoder, Request, STOP_WAITING};

/// Each fault strikes the keys that contain its text.
#[derive(Clone, Copy)]
pub enum Fault {
    CorruptsValue(&'static str),
    StopsCounting(&'static str),
    /// Answers the first ADD and the first WAIT, and keeps any second rank from arriving.
    OpensBarrierEarly,
    NeverReleases(&'static str),
    /// That of a rank: bench first looks for the target, and then connects its bystander.
    DropsThirdConnection,
}

struct Store {
    fault: Fault,
    values: Mutex<HashMap<Vec<u8>, Vec<u8>>>,
    written: Condvar,
}

/// Serves on a loopback port until the test process ends, and returns the address.
pub fn start(fault: Fault) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let store = Arc::new(Store { fault, values: Mutex::default(), written: Condvar::new() });
    thread::spawn(move || {
        for (index, stream) in listener.incoming().flatten().enumerate() {
            if matches!((fault, index), (Fault::DropsThirdConnection, 2)) {
                continue;
            }
            let store = store.clone();
            thread::spawn(move || store.serve(stream));
        }
    });
    address
}

impl Store {
    fn serve(&self, mut stream: TcpStream) -> io::Result<()> {
        let mut input = Vec::new();
        loop {
            let mut byte = [0];
            stream.read_exact(&mut byte)?;
            input.extend(byte);
            if let Some((request, _)) =
                Decoder::default().decode(&input, &Limits::default()).unwrap()
            {
                stream.write_all(&self.answer(request))?;
                input.clear();
            }
        }
    }

    fn answer(&self, request: Request<'_>) -> Vec<u8> {
        let mut values = self.values.lock().unwrap();
        match request {
            Request::Validate => vec![],
            Request::Ping { nonce } => nonce.to_vec(),
            Request::Set { key, value } => {
                values.insert(key.to_vec(), value.to_vec());
                self.written.notify_all();
                vec![]
            }
            Request::Get { key } => {
                let mut value = values[key].clone();
                if matches!(self.fault, Fault::CorruptsValue(text) if has(key, text)) {
                    *value.last_mut().unwrap() ^= 1;
                }
                [&(value.len() as u64).to_le_bytes(), &value[..]].concat()
            }
            Request::Add { key, .. } => {
                // A counter is a tally, with one byte for each ADD.
                let tally = values.entry(key.to_vec()).or_default();
                tally.push(0);
                match self.fault {
                    Fault::StopsCounting(text) if has(key, text) => 1_i64.to_le_bytes().to_vec(),
                    Fault::OpensBarrierEarly if has(key, "arrived") && tally.len() > 1 => vec![],
                    _ => (tally.len() as i64).to_le_bytes().to_vec(),
                }
            }
            Request::Wait { mut keys } => {
                let key = keys.next().unwrap();
                match self.fault {
                    Fault::NeverReleases(text) if has(key, text) => return vec![],
                    Fault::OpensBarrierEarly if has(key, "arrived") => {}
                    _ => drop(self.written.wait_while(values, |it| !it.contains_key(key))),
                }
                vec![STOP_WAITING]
            }
            other => panic!("the boot storm has no {other:?}"),
        }
    }
}

fn has(key: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(key).contains(text)
}
