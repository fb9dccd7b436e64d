//! A loopback port that passes traffic on to one of the test's processes, or alters or drops it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

/// Returns the relay's address. `pass` may change each piece, and says whether it goes on.
pub fn relay(target: &str, pass: impl Fn(&mut [u8]) -> bool + Send + Sync + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (target, pass) = (target.to_owned(), Arc::new(pass));
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else {
                continue;
            };
            for (from, to) in [(&near, &far), (&far, &near)] {
                let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                let pass = Arc::clone(&pass);
                thread::spawn(move || {
                    let mut buffer = [0; 1 << 16];
                    let mut is_whole = to.set_nodelay(true).is_ok();
                    while let Ok(length @ 1..) = from.read(&mut buffer) {
                        let piece = &mut buffer[..length];
                        // A stream with a hole is of no use, so it stays silent.
                        is_whole = is_whole && pass(piece) && to.write_all(piece).is_ok();
                    }
                    let _ = to.shutdown(Shutdown::Both);
                });
            }
        }
    });
    address
}
