//! The three sources together, as an operator meets them.

use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use tempfile::TempDir;

use super::*;

const SECRET: &str = "s3cr3t";

fn invoke(flags: &str, variables: &[(&str, &str)]) -> Result<Invocation, clap::Error> {
    let args = ["musterd"].into_iter().chain(flags.split_whitespace()).map(OsString::from);
    Invocation::parse_in(args, &|name| {
        variables.iter().find(|&&(set, _)| set == name).map(|(_, value)| value.into())
    })
}

fn from_flags(flags: &str) -> Result<Settings, String> {
    invoke(flags, &[]).unwrap().load().map_err(|error| error.to_string())
}

/// A directory that holds `muster.toml`.
struct Site(TempDir);

impl Site {
    fn with(config: impl AsRef<[u8]>) -> Self {
        let site = Self(TempDir::new().unwrap());
        site.write("muster.toml", config);
        site
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn invoke(&self, flags: &str, variables: &[(&str, &str)]) -> Invocation {
        let path = self.0.path().join("muster.toml");
        invoke(flags, &[variables, &[("MUSTER_CONFIG", path.to_str().unwrap())]].concat()).unwrap()
    }

    fn load(&self) -> Settings {
        self.invoke("", &[]).load().unwrap()
    }

    fn refusal(&self) -> String {
        self.invoke("", &[]).load().unwrap_err().to_string()
    }
}

fn ports(settings: &Settings) -> Vec<u16> {
    settings.standing.iter().map(|job| job.listen.port()).collect()
}

#[test]
fn the_defaults_stay_on_loopback() {
    let settings = from_flags("").unwrap();
    assert_eq!(settings.standing, [StandingJob::at("127.0.0.1:29500".parse().unwrap())]);
    assert_eq!(settings.admin.to_string(), "127.0.0.1:29501");
}

/// Spelled out, so that renaming a released setting fails a test.
const EVERY_SETTING: &[(&str, &str)] = &[
    ("listen", "[::1]:1"),
    ("admin", "127.0.0.1:2"),
    ("job_address", "::"),
    ("job_ports", "3-4"),
    ("advertise", "muster.example"),
    ("reactors", "1023"),
    ("io", "epoll"),
    ("expect_ranks", "5"),
    ("spread_after", "6"),
    ("key_bytes_max", "7KiB"),
    ("value_bytes_max", "8MiB"),
    ("request_keys_max", "9"),
    ("request_bytes_max", "10MiB"),
    ("memory_max", "11KiB"),
    ("standing_idle", "12s"),
    ("standing_reset", "false"),
    ("job_idle", "13m"),
    ("port_rest", "0s"),
    ("keepalive", "14s"),
    ("stuck_after", "15h"),
    ("history_max", "300"),
    ("safe_to_exit", "true"),
    ("state_dir", "/state"),
    ("allow_open_admin", "true"),
    ("tls_cert", "/cert.pem"),
    ("tls_key", "/key.pem"),
    ("admin_tls", "true"),
    ("etcd", "https://etcd-0:2379"),
    ("etcd_prefix", "/other"),
    ("etcd_cert", "/etcd.pem"),
    ("etcd_key", "/etcd.key"),
    ("pool_ca", "/ca.pem"),
    ("advertise_admin", "[fd00::1]:9"),
    ("lost_after", "30s"),
    ("log_format", "json"),
    ("log_level", "debug"),
];

#[test]
fn every_setting_is_a_flag_a_variable_and_a_key() {
    let (mut flags, mut names, mut file) = (String::new(), Vec::new(), String::new());
    for (key, value) in EVERY_SETTING {
        flags += &format!(" --{} {value}", key.replace('_', "-"));
        names.push((format!("MUSTER_{}", key.to_uppercase()), *value));
        file += &format!("{key} = \"{value}\"\n");
    }
    let variables: Vec<_> = names.iter().map(|(name, value)| (name.as_str(), *value)).collect();
    let from_variables = invoke("", &variables).unwrap().load().unwrap();

    assert!(schema::keys().eq(EVERY_SETTING.iter().map(|&(key, _)| key)));
    let expected = Settings {
        standing: vec![StandingJob::at("[::1]:1".parse().unwrap())],
        admin: "127.0.0.1:2".parse().unwrap(),
        job_address: "::".parse().ok(),
        job_ports: 3..=4,
        advertise: Some("muster.example".into()),
        reactors: 1023,
        io: IoChoice::Epoll,
        expect_ranks: 5,
        spread_after: 6,
        limits: RequestLimits {
            key_bytes_max: 7 << 10,
            value_bytes_max: 8 << 20,
            request_keys_max: 9,
            request_bytes_max: 10 << 20,
        },
        memory_max: 11 << 10,
        standing_idle: Duration::from_secs(12),
        standing_reset: false,
        job_idle: Duration::from_mins(13),
        port_rest: Duration::ZERO,
        keepalive: Duration::from_secs(14),
        stuck_after: Duration::from_hours(15),
        history_max: 300,
        safe_to_exit: true,
        state_dir: Some("/state".into()),
        allow_open_admin: true,
        tls: Some(TlsFiles { cert: "/cert.pem".into(), key: "/key.pem".into() }),
        admin_tls: true,
        pool: PoolSettings {
            etcd: vec![Url { is_tls: true, host: "etcd-0".into(), port: 2379 }],
            prefix: "/other".into(),
            etcd_cert: Some("/etcd.pem".into()),
            etcd_key: Some("/etcd.key".into()),
            ca: Some("/ca.pem".into()),
            advertise_admin: Some(("fd00::1".into(), 9)),
            lost_after: Duration::from_secs(30),
        },
        log_format: LogFormat::Json,
        log_level: tracing::Level::DEBUG,
        ..Settings::default()
    };
    for settings in [from_flags(&flags).unwrap(), from_variables, Site::with(file).load()] {
        assert_eq!(format!("{settings:?}"), format!("{expected:?}"));
    }

    let reloaded = ["memory_max", "tls_cert", "tls_key", "etcd_cert", "etcd_key", "pool_ca"];
    let others = Vec::from_iter(schema::keys().filter(|key| !reloaded.contains(key)));
    assert_eq!(Settings::default().restart_needed_for(&expected), others);
}

#[test]
fn the_default_limits_are_those_of_the_codecs() {
    assert_eq!(muster_wire::Limits::default(), Settings::default().limits.into());
}

#[test]
fn a_bad_value_is_refused_even_if_it_is_overridden() {
    let error = Site::with("reactors = 0").invoke("--reactors 1", &[]).load().unwrap_err();
    assert!(error.to_string().contains("line 1: bad value"), "{error}");
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let site = Site::with("reactors = 1\nexpect_ranks = 1\nspread_after = 1");
    let variables = [("MUSTER_REACTORS", "2"), ("MUSTER_EXPECT_RANKS", "2")];
    let settings = site.invoke("--reactors 3", &variables).load().unwrap();
    assert_eq!((settings.reactors, settings.expect_ranks, settings.spread_after), (3, 2, 1));
}

#[test]
fn the_winning_source_gives_the_whole_list_of_etcd_members() {
    let site = Site::with("etcd = [\"http://old:1\"]");
    let settings = site.invoke("", &[("MUSTER_ETCD", "http://a:1, http://b:2")]).load().unwrap();
    let urls: Vec<_> = settings.pool.etcd.iter().map(ToString::to_string).collect();
    assert_eq!(urls, ["http://a:1", "http://b:2"]);
}

#[test]
fn foreign_and_empty_variables_do_not_matter() {
    let variables = [
        ("MUSTER_PORT", "tcp://10.0.0.1:29500"),
        ("MUSTER_ADMIN_PORT", "tcp://10.0.0.1:29501"),
        ("MUSTER_SERVER", "elsewhere:1"),
        ("MUSTER_TOKEN", SECRET),
        ("MUSTER_JOB", "train"),
        ("MUSTER_LISTEN", ""),
        ("MUSTER_CONFIG", ""),
    ];
    let settings = invoke("", &variables).unwrap().load().unwrap();
    assert_eq!(format!("{settings:?}"), format!("{:?}", Settings::default()));
}

#[test]
fn check_is_a_flag_and_a_variable() {
    assert!(!invoke("", &[]).unwrap().check);
    assert!(invoke("--check", &[]).unwrap().check);
    assert!(invoke("", &[("MUSTER_CHECK", "1")]).unwrap().check);
    assert!(invoke("", &[("MUSTER_CHECK", "perhaps")]).is_err());
}

#[test]
fn listen_is_replaced_as_a_whole_and_standing_tables_are_added() {
    let table = "[[standing]]\nlisten = '[::1]:9'\nranks = 4\nnetworks = ['10.0.0.7']";
    assert_eq!(ports(&Site::with(table).load()), [9]);

    let site = Site::with(format!("listen = ['[::1]:1', '[::1]:2']\n{table}"));
    assert_eq!(ports(&site.load()), [1, 2, 9]);
    let variables = [("MUSTER_LISTEN", "[::1]:3, [::1]:4")];
    assert_eq!(ports(&site.invoke("", &variables).load().unwrap()), [3, 4, 9]);
    let settings = site.invoke("--listen [::1]:0 --listen [::1]:0", &variables).load().unwrap();
    assert_eq!(ports(&settings), [0, 0, 9]);

    let networks = vec!["10.0.0.7/32".parse().unwrap()];
    let options = JobOptions { ranks: Some(4), networks, ..JobOptions::default() };
    assert_eq!(settings.standing[2].options, options);
}

#[test]
fn a_bad_flag_or_variable_is_named() {
    for (flags, refusal) in [
        ("--reactors 0", "--reactors: bad value \"0\" for reactors: expected a whole number"),
        ("--keepalive 3s", "from 4s to 9h"),
        ("--listen [::1]:1 --listen [::1]:1", "--listen: [::1]:1 is used twice"),
        ("--listen 127.0.0.1:29501", "--listen: 127.0.0.1:29501 is used twice"),
        ("--tls-key key.pem", "--tls-key: tls_key needs tls_cert"),
        ("--admin-tls", "--admin-tls: admin_tls needs tls_cert"),
        ("--value-bytes-max 1GiB", "past request_bytes_max = 512MiB"),
        ("--config /no/such.toml", "/no/such.toml: cannot read the file"),
    ] {
        let error = from_flags(flags).unwrap_err();
        assert!(error.contains(refusal), "{flags}: {error}");
    }
    let error = invoke("", &[("MUSTER_IO", "poll")]).unwrap().load().unwrap_err().to_string();
    assert!(error.starts_with("MUSTER_IO: ") && error.ends_with("auto, uring, epoll"), "{error}");
}

#[test]
fn an_admin_address_beyond_loopback_needs_a_token_or_consent() {
    let error = from_flags("--admin 0.0.0.0:1").unwrap_err();
    assert!(error.contains("operator_token") && error.contains("--allow-open-admin"), "{error}");
    assert!(from_flags("--admin 0.0.0.0:1 --allow-open-admin").is_ok());
    assert!(from_flags("--admin [::ffff:127.0.0.1]:1").is_ok());
    assert_eq!(Site::with("admin = '[::]:1'\ntenants.a.token = 'x'").load().tenants.len(), 1);
}

#[test]
fn tenants_are_read_with_paths_relative_to_the_file() {
    let site = Site::with(format!(
        "operator_token = 'op-{SECRET}'\ntls_cert = 'cert.pem'\ntls_key = '/key.pem'\n\
         [tenants.vision]\ntoken_file = 'vision.token'\nclient_ca = 'ca.pem'\njobs_max = 0\n\
         connections_max = 20_000\nkeys_max = 3\nbytes_max = '64 MB'\n\
         [tenants.\"a.b\"]\ntoken = 'other'"
    ));
    site.write("vision.token", format!("\u{feff}{SECRET}\r\n"));
    let settings = site.load();

    let [dotted, vision] = &settings.tenants[..] else { panic!("{:?}", settings.tenants) };
    assert_eq!((dotted.name.as_str(), dotted.quota), ("a.b", Quota::default()));
    assert!(vision.tokens["default"].matches(SECRET.as_bytes()));
    let Quota { jobs, connections, keys, bytes } = vision.quota;
    assert_eq!([jobs, connections, keys, bytes], [0, 20_000, 3, 64_000_000].map(Some));
    assert_eq!(vision.client_ca, Some(site.0.path().join("ca.pem")));
    let tls = TlsFiles { cert: site.0.path().join("cert.pem"), key: "/key.pem".into() };
    assert_eq!(settings.tls, Some(tls));
    assert!(!format!("{settings:?}").contains(SECRET));
}

#[test]
fn the_file_is_read_however_it_was_saved() {
    let text = "\u{feff}# café\r\nmemory_max = '64MiB'\r\njob_idle = 90\r\n";
    for bytes in [
        text.as_bytes().to_vec(),
        text.replace('\n', "").into_bytes(),
        text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ] {
        let settings = Site::with(bytes).load();
        assert_eq!((settings.memory_max, settings.job_idle), (64 << 20, Duration::from_secs(90)));
    }
}

#[test]
fn a_size_is_read_however_it_was_typed() {
    for (typed, bytes) in [
        ("'64MiB'", 64 << 20),
        ("\"64 MB\"  # decimal", 64_000_000),
        ("'64\u{a0}MiB '", 64 << 20),
        ("67_108_864", 64 << 20),
    ] {
        assert_eq!(Site::with(format!("memory_max = {typed}")).load().memory_max, bytes, "{typed}");
    }
}

#[test]
fn a_token_file_is_read_however_it_was_saved_unless_it_holds_more_or_less_than_a_token() {
    let site = Site::with("\noperator_token_file = 'token'");
    for bytes in [
        SECRET.into(),
        format!("{SECRET}\n").into_bytes(),
        format!("\u{feff} {SECRET} \r\n\r\n").into_bytes(),
        format!("\u{feff}{SECRET}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        site.write("token", bytes);
        assert!(site.load().operator_token.unwrap().matches(SECRET.as_bytes()));
    }
    for (text, cause) in [("\r\n".into(), "is empty"), (format!("{SECRET}\nold\n"), "one word")] {
        site.write("token", text);
        let error = site.refusal();
        assert!(error.contains("line 2: ") && error.contains(cause), "{error}");
        assert!(!error.contains(SECRET), "{error}");
    }
}

#[test]
fn other_encodings_are_refused_by_name() {
    let unmarked: Vec<u8> = "io = 'auto'".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (bytes, line) in [(&b"\n# caf\xe9"[..], 2), (&unmarked, 1), (b"\xff\xfe\n\0a", 2)] {
        let error = Site::with(bytes).refusal();
        assert!(
            error.contains(&format!("line {line}: ")) && error.ends_with("as UTF-8"),
            "{error}"
        );
    }
}

#[test]
fn a_mistake_in_the_file_names_its_line_and_cause_but_no_token() {
    for (config, line, cause) in [
        ("\nreactor = 2", 2, "did you mean reactors?"),
        ("job-ports = '1-2'", 1, "did you mean job_ports?"),
        ("\n\nmemory_max = 64MiB", 3, "must be quoted"),
        ("io = “auto”", 1, "has '“', which is not ASCII"),
        ("```toml\nio = 'auto'\n```", 1, "key with no value"),
        ("io = 'auto'\n\u{feff}reactors = 1", 2, r"has '\u{feff}'"),
        ("io\u{a0}= 'auto'", 1, r"has '\u{a0}'"),
        ("\r\n\r\nmemory_max = 64 MB\r\n", 3, "must be quoted"),
        ("memory_max = '1,024MiB'", 1, "expected a size"),
        ("[[standing]]\nlisten = '[::1]:1'\nranks = '64'", 3, "string, expected u32"),
        ("[[standing]]\nlisten = '[::1]:1'\nnetworks = '::1'", 3, "expected a sequence"),
        ("io = 'auto'\nio = 'epoll'", 2, "duplicate key"),
        ("reactors = [1]", 1, "takes one value"),
        ("listen = []", 1, "is empty"),
        ("listen = [\n'[::1]:1',\n'29500',\n]", 3, "expected HOST:PORT"),
        ("listen = '[::1]:1'\n[[standing]]\nlisten = '[::1]:1'", 3, "used twice"),
        ("\n[[standing]]\nranks = 4", 2, "needs listen"),
        ("[[standing]]\nlisten = '[::1]:1'\nrank = 4", 3, "unknown field `rank`"),
        ("[[standing]]\nlisten = '[::1]:1'\nranks = 0", 3, "at least 1"),
        ("[[standing]]\nlisten = '[::1]:1'\nnetworks = ['lan']", 3, "is not a network"),
        ("[[standing]]\noperator_token = 's3cr3t'", 2, "move it above the first table"),
        ("operator_token = s3cr3t", 1, "must be quoted"),
        ("operator_token = 's3cr3t", 1, "string"),
        ("operator_token = 's3cr3t s3cr3t'", 1, "character 7"),
        ("operator_token = ['s3cr3t']", 1, "expected a string"),
        ("operator_token = ''", 1, "empty"),
        ("operator_token_file = 's3cr3t'", 1, "No such file"),
        ("operator_token = 's3cr3t'\noperator_token_file = 'x'", 2, "keep one"),
        ("io = '''\nauto\noperator_token = 's3cr3t'\n'''", 1, "one line"),
        ("tenants = 's3cr3t'", 1, "expected a map"),
        ("standing = 's3cr3t'", 1, "must be a table"),
        ("tls_cert = '''\nc\noperator_token = 's3cr3t'\n'''", 1, "one line"),
        ("[[standing]]\nprotocol = 's3cr3t'", 2, "unknown variant, expected one of `auto`"),
        ("[tenants]\na = 'x, expected s3cr3t'", 2, "expected a table"),
        ("[tenants]\na = ['s3cr3t']", 2, "expected a table"),
        ("[tenants]\na = 's3cr3t'", 2, "expected a table"),
        ("\n[tenants.a]\njobs_max = 1", 2, "needs a token"),
        ("[tenants.'a b']\ntoken = 's3cr3t'", 1, "a tenant's name"),
        ("[tenants.a.b]\ntoken = 's3cr3t'", 1, "unknown field `b`"),
        ("[tenants.a]\ntokn = 's3cr3t'", 2, "`tokn`, expected one of `token`"),
        ("[tenants.a]\ntoken = 's3cr3t'\njobs_max = -1", 3, "whole number"),
        ("[tenants.a]\ntoken = 's3cr3t'\nreactors = 1", 3, "move it above the first table"),
        ("[tenants.a]\ntoken = 's3cr3t'\nclient_ca = 'ca.pem'", 3, "needs tls_cert"),
        ("operator_token = 's3cr3t'\n[tenants.a]\ntoken = 's3cr3t'", 3, "same token as the oper"),
        ("operator_token = 's3cr3t'\nmetrics_token = 's3cr3t'", 2, "same token as the oper"),
        ("metrics_token = 's3cr3t'", 1, "needs an operator_token or a tenant"),
        ("tenants.b.token = 's3cr3t'\ntenants.a.token = 's3cr3t'", 2, "same token as tenant b"),
        ("[tenants.a]\ntokens.b = 's3cr3t'", 2, "[tenants.NAME.tokens.TOKEN_NAME]"),
        ("[tenants.a]\ntokens = ['s3cr3t']", 2, "expected a map"),
        ("[tenants.a.tokens.b]", 1, "tokens.b needs a token or a token_file"),
        ("[tenants.a.tokens.'b c']\ntoken = 's3cr3t'", 1, "a token's name is"),
        ("[tenants.a]\ntoken = 's3cr3t'\ntokens.b.token = 's3cr3t'", 3, "same token as tenant a"),
        ("[tenants.a]\ntoken = 'x'\ntokens.default.token = 's3cr3t'", 3, "choose another"),
    ] {
        let error = Site::with(config).refusal();
        assert!(error.contains(&format!("muster.toml, line {line}: ")), "{config}\n{error}");
        assert!(error.contains(cause) && !error.contains(SECRET), "{config}\n{error}");
    }
}

#[test]
fn a_reload_names_the_changes_that_need_a_restart() {
    let site = Site::with("[[standing]]\nlisten = '[::1]:1'");
    let invocation = site.invoke("", &[]);
    let running = invocation.load().unwrap();
    let ignored = |config: &str| {
        site.write("muster.toml", config);
        running.restart_needed_for(&invocation.reload(&running, running.has_tokens()).unwrap())
    };

    let live = "memory_max = 1\ntls_cert = 'c'\ntls_key = 'k'\ntenants.a.token = 'x'";
    assert!(ignored(&format!("listen = '[::1]:1'\n{live}")).is_empty());
    assert_eq!(ignored("io = 'epoll'\nkey_bytes_max = 65537"), ["listen", "io", "key_bytes_max"]);
    assert_eq!(ignored("[[standing]]\nlisten = '[::1]:1'\nspread = false"), ["standing"]);
    let authority = "tenants.default = { token = 'y', client_ca = 'ca' }";
    assert_eq!(
        ignored(&format!("listen = '[::1]:1'\n{live}\n{authority}")),
        ["tenants.default.client_ca (for standing jobs)"]
    );
}

#[test]
fn a_reload_cannot_unguard_the_admin_address_in_use() {
    for (config, lost) in [
        ("admin = '0.0.0.0:1'\noperator_token = 'x'", "a token"),
        ("operator_token = 'x'", "a token"),
        ("admin_tls = true\ntls_cert = 'c'\ntls_key = 'k'", "tls_cert"),
    ] {
        let site = Site::with(config);
        let invocation = site.invoke("", &[]);
        let running = invocation.load().unwrap();
        site.write("muster.toml", "");
        assert!(
            invocation
                .reload(&running, running.has_tokens())
                .unwrap_err()
                .to_string()
                .contains(lost)
        );
    }
}
