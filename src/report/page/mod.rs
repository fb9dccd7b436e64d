//! The live page, and `report.html`, which is the same page with its data inside.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use serde_json::json;

use super::history::History;
use super::live::LiveState;
use super::token::PageKey;
use crate::distributed::control::ProcessStatus;
use crate::distributed::protocol::{JobStatus, Peer};

const STYLE: &str = concat!(
    include_str!("uplot-1.6.32/uPlot.min.css"),
    include_str!("page.css")
);
const SCRIPT: &str = concat!(
    "/*\n",
    include_str!("uplot-1.6.32/LICENSE"),
    "*/\n",
    include_str!("uplot-1.6.32/uPlot.iife.min.js"),
    include_str!("dom.js"),
    include_str!("plot.js"),
    include_str!("curves.js"),
    include_str!("page.js"),
    include_str!("live.js"),
);
/// A page that has lost its leader asks this many other processes.
const MAX_PAGES: usize = 8;

pub fn live() -> String {
    assemble("null")
}

/// What the live page asks for every second.
pub fn data(status: &ProcessStatus, live: &LiveState, key: &PageKey) -> String {
    json!({
        "me": status.me.to_string(),
        "ask": status.ask.as_ref().map(ToString::to_string),
        "pages": other_pages(&status.pages, key),
        "exits": live.is_closing(),
        "job": live.end().as_ref().or(status.job.as_ref()),
        "history": *live.history.lock(),
    })
    .to_string()
}

/// What the page of another process asks, to find the leader.
pub fn directions(status: &ProcessStatus, live: &LiveState, key: &PageKey) -> String {
    let has_claim = status.job.as_ref().is_some_and(|job| job.generation > 0);
    let leads = has_claim && live.end().is_none();
    json!({"leads": leads, "pages": other_pages(&status.pages, key)}).to_string()
}

/// As `host:port`, with a token on loopback, for a browser that reaches the first. Another machine's loopback is no use to it.
fn other_pages(pages: &[(Peer, SocketAddr)], key: &PageKey) -> BTreeSet<String> {
    fn host(peer: &Peer) -> &str {
        peer.address.rsplit_once(':').unwrap_or_default().0
    }
    let mut found = BTreeSet::new();
    let Some(((me, _), others)) = pages.split_first() else {
        return found;
    };
    for (peer, page) in others.iter().filter(|(peer, _)| peer != me) {
        if found.len() == MAX_PAGES {
            break;
        } else if page.ip().is_unspecified() {
            found.insert(format!("{}:{}", host(peer), page.port()));
        } else if !page.ip().is_loopback() {
            found.insert(page.to_string());
        } else if peer.is_on_loopback() || host(peer) == host(me) {
            found.insert(format!("{page}/{}", key.token(page.port())));
        }
    }
    found
}

pub fn saved(job: &JobStatus, history: &History) -> String {
    // Inside a script element only `<` can end the data, and in JSON it occurs only in strings.
    let data = json!({"job": job, "history": history}).to_string();
    assemble(&data.replace('<', "\\u003c"))
}

fn assemble(data: &str) -> String {
    include_str!("page.html")
        .replacen("/* style */", STYLE, 1)
        .replacen("/* script */", SCRIPT, 1)
        .replacen("/* data */", data, 1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Identity, Role};

    #[test]
    fn a_browser_is_told_only_of_pages_that_it_can_reach() {
        let pages = [
            ("node1:2220", "127.0.0.1:80"),
            ("node1:2221", "127.0.0.1:81"),
            ("node2:2222", "127.0.0.1:82"),
            ("node2:2223", "0.0.0.0:83"),
            ("node3:2224", "10.0.0.3:84"),
            ("[fd00::4]:2225", "[::]:85"),
        ];
        let worker = |index| Identity {
            role: Role::Worker,
            index,
        };
        let pages: Vec<_> = ((0..).zip(pages))
            .map(|(index, (at, page))| (Peer::new(worker(index), at), page.parse().unwrap()))
            .collect();
        let key = PageKey("k".into());
        let local = format!("127.0.0.1:81/{}", key.token(81));
        let expected = ["10.0.0.3:84", &local, "[fd00::4]:85", "node2:83"];
        assert_eq!(Vec::from_iter(other_pages(&pages, &key)), expected);
    }
}
