use super::compile::{Inner, Step};
use super::{ProgramConfig, fuzz};

fn steps(map: Option<&str>, text: &str) -> anyhow::Result<Vec<Step>> {
    let mut config = ProgramConfig::default();
    config.add_file("file", map, text.into())?;
    Ok(super::compile::compile(&config.sources, &fuzz::map_defs(), None, false)?.steps)
}

/// The keys and the values of the only batch.
#[track_caller]
fn batch(map: Option<&str>, text: &str) -> (Vec<u8>, Vec<u8>) {
    match steps(map, text).unwrap().pop() {
        Some(Step::Entries(batch)) => (batch.entries.keys, batch.entries.values),
        other => panic!("{other:?}"),
    }
}

fn error(text: &str) -> String {
    format!("{:#}", steps(None, text).unwrap_err())
}

#[test]
fn every_way_of_writing_a_struct_gives_the_same_bytes() {
    let mut rng = fastrand::Rng::with_seed(14);
    for _ in 0..300 {
        let ip = std::net::Ipv4Addr::from_bits(rng.u32(..));
        let (key, port, low, high) = (rng.u32(..), rng.u16(..), rng.u8(..8), rng.u8(..32));
        let [first, second] = [rng.u16(..), rng.u16(..)];
        let (mode, mode_number) = if rng.bool() { ("ON", 7) } else { ("OFF", 0) };
        let address = [&ip.octets()[..], &[0; 12]].concat();
        let bytes = [
            &address[..],
            &port.to_be_bytes(),
            &[low | high << 3, mode_number],
            &first.to_le_bytes(),
            &second.to_le_bytes(),
        ]
        .concat();
        let wanted = (key.to_le_bytes().to_vec(), bytes.clone());

        let mut named = [
            format!("ip={ip}"),
            if rng.bool() {
                format!("port={port}")
            } else {
                format!("port = be16:{port}")
            },
            format!("low={low}"),
            format!("high={high:#x}"),
            format!("mode={mode}"),
            if rng.bool() {
                format!("inner={{pair=[{first}, {second}]}}")
            } else {
                format!("inner.pair[1]={second},inner.pair[0]={first}")
            },
        ];
        rng.shuffle(&mut named);
        assert_eq!(
            batch(None, &format!("vips[{key}]={{{}}}", named.join(","))),
            wanted
        );
        assert_eq!(
            batch(
                Some("vips"),
                &format!(
                    "{key} = {{ # one\r\n{},\r\n}}",
                    named.join(", # ] more\r\n")
                )
            ),
            wanted
        );

        let raw = |bytes: &[u8]| {
            format!(
                "{:?}",
                bytes
                    .iter()
                    .map(|byte| format!("{byte:#04x}"))
                    .collect::<Vec<_>>()
            )
        };
        assert_eq!(
            batch(
                Some("vips"),
                &format!(r#"[{{"key":{},"value":{}}}]"#, raw(&wanted.0), raw(&bytes))
            ),
            wanted
        );
        // Without -j, bpftool leaves a bitfield's hex unquoted.
        let formatted = format!(
            r#"[{{"elements": [{{"key": {key}, "value": {{"": {{"ip": {}, "ip6": {address:?}}}, "port": {}, "low": {low:#x},
               "high": "{high:#x}", "mode": "{mode}", "inner": {{"pair": [{first},{second}]}}}}}}], "name": "vips"}}]"#,
            u32::from_le_bytes(ip.octets()),
            port.swap_bytes()
        );
        assert_eq!(batch(None, &formatted), wanted);
    }
}

#[test]
fn a_range_includes_both_ends() {
    let mut rng = fastrand::Rng::with_seed(15);
    for _ in 0..100 {
        let first = rng.u32(..1000);
        let last = first + rng.u32(..50);
        let (keys, values) = batch(None, &format!("ring[{first}..{last:#x}]=9"));
        assert_eq!(
            keys,
            (first..=last)
                .flat_map(u32::to_le_bytes)
                .collect::<Vec<_>>()
        );
        assert_eq!(values, [9, 0, 0, 0].repeat((last - first + 1) as usize));
    }
    assert_eq!(
        batch(None, "ring[10.0.0.255..10.0.1.0]=1").0,
        [10, 0, 0, 255, 10, 0, 1, 0]
    );
    assert_eq!(batch(None, "ring[u8:1,...]=1").0, [1, 0, 0, 0]);
}

#[test]
fn a_map_of_maps_takes_new_maps_named_ones_and_their_entries() {
    let steps = steps(None, "maps[0..1]=new:50\nmaps[2]=ring\nmaps[3][4]=5").unwrap();
    assert!(
        matches!(&steps[0], Step::Inner { keys, inner: Inner::New(Some(50)), .. } if keys.len() == 8)
    );
    assert!(matches!(&steps[1], Step::Inner { inner: Inner::Named(name), .. } if name == "ring"));
    assert!(
        matches!(&steps[2], Step::Entries(batch) if batch.outer == Some(vec![3, 0, 0, 0]) && batch.entries.keys[0] == 4)
    );
}

#[test]
fn a_mistake_is_named_with_what_would_do() {
    for (text, cause) in [
        (
            "\nvips[1]={prot=1}",
            "file: line 2: vips[1]: the value: there is no field named prot (it has: ip, ip6, port, low, high, mode, inner)",
        ),
        ("vips[1]={mode=on}", "on is not one of: OFF, ON"),
        ("vips[1]={low=8}", "8 doesn't fit in 3 bits"),
        (
            "vips[1]={port=10.0.0.1}",
            "makes 4 bytes where 2 are needed",
        ),
        ("vips[1]={inner.pair=[1,2,3]}", "only 2 elements"),
        ("vips[1]={port=1", "never closed"),
        ("ring[1]={a=1}", "no BTF"),
        ("ring[5..4]=1", "backwards"),
        ("ring[0..4000000000]=1", "limit of 1 GiB"),
        ("ring[1][2]=3", "holds no maps"),
        ("maps[1]=3", "`new`"),
        (r#"{"error": "no such map"}"#, "bpftool's error"),
    ] {
        assert!(error(text).contains(cause), "{text}: {}", error(text));
    }
}

#[test]
fn a_dump_that_is_cut_anywhere_is_refused() {
    let dump = r#"[{"key": 1, "values": [{"cpu": 0, "value": 12}, {"cpu": 1, "value": 34}]}, {"key": 2, "values": [{"cpu": 0, "value": 5}]}]"#;
    assert_eq!(steps(Some("ring"), dump).unwrap().len(), 2);
    for length in 1..dump.len() {
        assert!(
            steps(Some("ring"), &dump[..length]).is_err(),
            "{}",
            &dump[..length]
        );
    }
}

#[test]
fn no_damage_makes_a_parser_panic() {
    let samples = [
        r#"vips[1..3]={ip6="a\"é", inner={pair=[1,2]}, high=0x1f} # x"#,
        r#"[{"name":"vips","elements":[{"key":1,"value":{"":{"ip":1}}}]}]"#,
    ];
    let mut rng = fastrand::Rng::with_seed(16);
    for sample in samples.iter().cycle().take(3000) {
        let mut characters: Vec<char> = sample.chars().collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..characters.len());
            characters[at] = rng
                .choice("[]{}\"\\=:,.#é\n-9".chars().collect::<Vec<_>>())
                .unwrap();
        }
        fuzz::all_parsers(&String::from_iter(characters));
    }
}
