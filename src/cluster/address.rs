//! `host:port` and `[IPv6]:port`.

use std::net::Ipv6Addr;

use anyhow::{Result, bail, ensure};

/// The host, without brackets, and the port.
pub fn split_address(address: &str) -> Result<(&str, u16)> {
    let Some((host, port)) = address.rsplit_once(':').filter(|_| !address.ends_with(']')) else {
        bail!("address \"{address}\" has no port; write it like {address}:2222");
    };
    let Ok(port) = port.parse() else {
        bail!("address \"{address}\" has the port \"{port}\"; use a number from 1 to 65535");
    };
    if let Some(inner) = host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        ensure!(
            inner.parse::<Ipv6Addr>().is_ok(),
            "address \"{address}\" has no IPv6 address in its brackets; write it like [::1]:2222"
        );
        return Ok((inner, port));
    }
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    ensure!(
        !host.is_empty() && host.chars().all(allowed),
        "address \"{address}\" is neither host:port nor [IPv6]:port"
    );
    Ok((host, port))
}

/// The one spelling under which an address is compared, dialled and shown.
pub(super) fn normalise(written: &str) -> Result<String> {
    let lower = written.trim().to_ascii_lowercase();
    let (host, port) = split_address(lower.strip_prefix("grpc://").unwrap_or(&lower))?;
    ensure!(
        port != 0,
        "address \"{written}\" has port 0, which no peer can dial; use a number from 1 to 65535"
    );
    Ok(match host.parse::<Ipv6Addr>() {
        Ok(ip) => format!("[{ip}]:{port}"),
        Err(_) => format!("{host}:{port}"),
    })
}
