//! The SSH session that we run under, which a measurement must not cut off.

use std::net::IpAddr;

use crate::text::field;
use hookbench_base::files::read_setting;

const MAX_ANCESTORS: usize = 64;

pub struct SshSession {
    pub client: IpAddr,
    pub server: IpAddr,
}

/// sudo removes `SSH_CONNECTION`, so our ancestors' environments are searched too.
pub fn ssh_session() -> Option<SshSession> {
    let ancestry = std::iter::successors(Some("self".to_string()), |pid| parent_of(pid));
    ancestry.take(MAX_ANCESTORS).find_map(session_of)
}

fn parent_of(pid: &str) -> Option<String> {
    let status = read_setting(format!("/proc/{pid}/status"))?;
    field(&status, "PPid").map(String::from)
}

fn session_of(pid: String) -> Option<SshSession> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    let mut variables = environment.split(|&byte| byte == 0);
    let value = variables.find_map(|entry| entry.strip_prefix(b"SSH_CONNECTION="))?;
    let words: Vec<&str> = std::str::from_utf8(value).ok()?.split(' ').collect();
    let [client, _client_port, server, ..] = words[..] else {
        return None;
    };
    Some(SshSession {
        client: parse_address(client)?,
        server: parse_address(server)?,
    })
}

/// Leaves off an IPv6 address's `%scope`.
fn parse_address(text: &str) -> Option<IpAddr> {
    let address: IpAddr = text.split('%').next()?.parse().ok()?;
    Some(address.to_canonical())
}
