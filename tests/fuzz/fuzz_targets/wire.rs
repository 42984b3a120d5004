//! The input as all that a guest sends to `vmpl boot`.

#![no_main]

use std::sync::mpsc;

use vmpl_wire::channels::Traffic;
use vmpl_wire::streams::Streams;
use vmpl_wire::{self as wire, Packet, STDIN, STDOUT, ToHost, VERSION};

libfuzzer_sys::fuzz_target!(init: vmpl_fuzz::sow("wire", seeds()), |data: &[u8]| listen(data));

fn frame(message: &ToHost) -> Vec<u8> {
    let body = postcard::to_stdvec(message).unwrap();
    [&(body.len() as u32).to_le_bytes(), &body[..]].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let session = [
        ToHost::Hello(VERSION),
        ToHost::KernelLog(b"SNP running at VMPL1\n".into()),
        ToHost::Started,
        ToHost::Stream(Packet::Data(STDOUT, b"output".into())),
        ToHost::Stream(Packet::Written(STDIN, 0)),
        ToHost::Suspended,
        ToHost::Pong,
        ToHost::Stream(Packet::Refused(STDIN)),
        ToHost::OutOfMemory(1),
        ToHost::Leftovers(b"archive".into()),
        ToHost::Changes(b"archive".into()),
        ToHost::Channel(1, Traffic::Broken),
        ToHost::Interrupted,
        ToHost::Exited(0),
        ToHost::Stream(Packet::End(STDOUT)),
        ToHost::CannotRun(2),
        ToHost::Failed("no reason".into()),
    ];
    let whole = session.iter().flat_map(frame).collect();
    session.iter().map(frame).chain([whole]).collect()
}

fn listen(mut port: &[u8]) {
    let (done, written) = mpsc::channel();
    let mut streams = Streams::new(drop);
    streams.add_source(STDIN, &b"input"[..]);
    streams.add_sink(STDOUT, Vec::new(), move |bytes| done.send(bytes).unwrap());

    let mut accepted = Vec::new();
    while let Ok(message) = wire::receive::<ToHost>(&mut port) {
        let again: ToHost = wire::receive(&mut &frame(&message)[..]).unwrap();
        assert_eq!(again, message);
        if let (ToHost::Stream(packet), ToHost::Stream(copy)) = (message, again) {
            match (streams.receive(packet), copy) {
                (Err(_), _) => break,
                (Ok(()), Packet::Data(_, bytes)) => accepted.extend(bytes),
                (Ok(()), _) => {}
            }
        }
    }
    // This fails if the guest has ended the stream itself.
    let _ = streams.receive(Packet::End(STDOUT));
    assert_eq!(written.recv().unwrap().unwrap(), accepted);
}
