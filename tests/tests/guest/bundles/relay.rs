//! The network between a client and an enclave, on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};

/// All that the client has sent, and all that it has been sent.
pub type Recording = [Vec<u8>; 2];

/// Carries one connection to `to`. `change` gets each byte for the client, with its position.
pub fn relay(
    to: &str,
    change: impl Fn(usize, &mut u8) + Send + 'static,
) -> (String, JoinHandle<Recording>) {
    let (listener, to) = (TcpListener::bind("127.0.0.1:0").unwrap(), to.to_owned());
    let address = listener.local_addr().unwrap().to_string();
    let carry = move || {
        let (client, server) = (
            listener.accept().unwrap().0,
            TcpStream::connect(to).unwrap(),
        );
        thread::scope(|scope| {
            let up = scope.spawn(|| copy(&client, &server, |_, _| ()));
            let down = copy(&server, &client, change);
            [up.join().unwrap(), down]
        })
    };
    (address, thread::spawn(carry))
}

fn copy(mut from: &TcpStream, mut to: &TcpStream, change: impl Fn(usize, &mut u8)) -> Vec<u8> {
    let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(len @ 1..) = from.read(&mut buffer) {
        (all.len()..)
            .zip(&mut buffer[..len])
            .for_each(|(at, it)| change(at, it));
        all.extend(&buffer[..len]);
        if to.write_all(&buffer[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
    all
}

/// Plays `bytes` to one client. Returns what that has sent.
pub fn replay(bytes: Vec<u8>) -> (String, JoinHandle<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let play = move || {
        let (mut client, mut sent) = (listener.accept().unwrap().0, Vec::new());
        let _ = client.write_all(&bytes);
        let _ = client.read_to_end(&mut sent);
        sent
    };
    (address, thread::spawn(play))
}
