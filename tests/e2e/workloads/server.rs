// An HTTP server on a free loopback port, with a thread for each connection. Now and then a request
// panics, and the server catches that.
use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Result, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;
use std::{panic, thread};

type Orders = Mutex<BTreeMap<u64, String>>;

fn respond(number: u64, headers: &HashMap<String, String>, orders: &Orders) -> String {
    assert!(number % 50 != 49);
    let key = number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 50;
    let order = format!("{:.3} {:?} {headers:?}", (key as f64).sqrt(), Instant::now());
    let mut rows: Vec<String> = {
        let mut orders = orders.lock().unwrap();
        orders.insert(key, order);
        orders.range(key..).take(20).map(|(id, text)| format!("{text} {id:x}")).collect()
    };
    rows.sort_by_key(|row| row.split(' ').next_back().map(str::to_uppercase));
    rows.join("\n")
}

fn serve(mut stream: TcpStream, orders: &Orders) -> Result<()> {
    let mut lines = BufReader::new(stream.try_clone()?).lines();
    for number in 0..1000 {
        let mut headers = HashMap::new();
        loop {
            let Some(line) = lines.next().transpose()? else { return Ok(()) };
            match line.split_once(' ') {
                Some((name, value)) => headers.insert(name.to_lowercase(), value.to_owned()),
                None => break,
            };
        }
        let body = panic::catch_unwind(|| respond(number, &headers, orders)).unwrap_or_default();
        let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        stream.write_all(response.as_bytes())?;
    }
    Ok(())
}

fn main() -> Result<()> {
    panic::set_hook(Box::new(|_| ()));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    eprintln!("listening on {}", listener.local_addr()?);
    let orders = Arc::new(Orders::default());
    for stream in listener.incoming() {
        let (stream, orders) = (stream?, orders.clone());
        thread::spawn(move || serve(stream, &orders));
    }
    Ok(())
}
