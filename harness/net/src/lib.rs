//! net

pub mod child;
pub mod machine;
pub mod pcap;
pub mod program;
pub mod sys;
pub mod testbed;
pub mod traffic;
