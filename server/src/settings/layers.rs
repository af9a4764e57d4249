//! Lays the sources over the defaults, then checks the rules that span several settings.

use std::collections::HashMap;
use std::net::SocketAddr;

use super::Settings;
use super::catalog::{ETCD, LISTEN, Setting};
use super::error::{Origin, SettingsError};
use super::file::FileSettings;
use super::values::show_size;

/// One setting as one source gave it. Only a list has other than one value.
#[derive(Clone, Debug)]
pub(super) struct Given {
    pub setting: &'static Setting,
    pub values: Vec<(String, Origin)>,
}

/// Where the value in force came from, for each key that was given.
type Origins<'a> = HashMap<&'static str, &'a Origin>;

pub(super) fn combine(file: FileSettings, overrides: &[Given]) -> Result<Settings, SettingsError> {
    let mut settings = Settings::default();
    let default_standing = std::mem::take(&mut settings.standing);
    let mut origins = Origins::new();
    let mut standing_origins = Vec::new();

    for Given { setting, values } in file.given.iter().chain(overrides) {
        if setting.key == LISTEN {
            settings.standing.clear();
            standing_origins = values.iter().map(|(_, origin)| origin).collect();
        }
        if setting.key == ETCD {
            settings.pool.etcd.clear();
        }
        for (text, origin) in values {
            (setting.read)(&mut settings, text).map_err(|cause| {
                origin.refuse(format!("bad value {text:?} for {}: {cause}", setting.key))
            })?;
            origins.insert(setting.key, origin);
        }
    }

    // A flag does not displace these, or it could strip a job of its `networks` unnoticed.
    for (job, origin) in &file.standing {
        settings.standing.push(job.clone());
        standing_origins.push(origin);
    }
    if settings.standing.is_empty() {
        settings.standing = default_standing;
        standing_origins.push(&Origin::Defaults);
    }
    settings.operator_token = file.access.operator_token;
    settings.metrics_token = file.access.metrics_token;
    settings.tenants = file.access.tenants;
    origins.extend(file.access.first_client_ca.iter().map(|origin| ("client_ca", origin)));

    check_addresses(&settings, &standing_origins, &origins)?;
    check_admin(&settings, &origins)?;
    check_tls(&origins, settings.admin_tls)?;
    check_limits(&settings, &origins)?;
    Ok(settings)
}

fn check_addresses(
    settings: &Settings,
    standing_origins: &[&Origin],
    origins: &Origins,
) -> Result<(), SettingsError> {
    let admin = (settings.admin, origins.get("admin").copied().unwrap_or(&Origin::Defaults));
    let standing = settings.standing.iter().map(|job| job.listen);
    let mut uses: Vec<_> = standing.zip(standing_origins.iter().copied()).chain([admin]).collect();
    // The later use is blamed, and a default is nobody's fault.
    uses.sort_by_key(|(_, origin)| !matches!(origin, Origin::Defaults));

    let mut taken = HashMap::<SocketAddr, &Origin>::new();
    for (address, origin) in uses.into_iter().filter(|(address, _)| address.port() != 0) {
        if let Some(first) = taken.insert(address, origin) {
            return Err(origin.refuse(format!(
                "{address} is used twice (first in {first}); each standing job and the admin \
                 address needs its own"
            )));
        }
    }
    Ok(())
}

fn check_admin(settings: &Settings, origins: &Origins) -> Result<(), SettingsError> {
    match origins.get("admin") {
        Some(origin) if settings.admin_needs_tokens() && !settings.has_tokens() => Err(origin
            .refuse(format!(
                "the admin address {} is beyond loopback and there are no tokens, so anyone could \
                 create and end jobs; set operator_token or add [tenants.NAME] in the --config \
                 file, or accept that with --allow-open-admin",
                settings.admin
            ))),
        _ => Ok(()),
    }
}

fn check_tls(origins: &Origins, admin_tls: bool) -> Result<(), SettingsError> {
    let needs = |key: &str, other: &str, wording: &str| match origins.get(key) {
        Some(origin) if !origins.contains_key(other) => {
            Err(origin.refuse(format!("{key} needs {wording}")))
        }
        _ => Ok(()),
    };
    needs("tls_cert", "tls_key", "tls_key too")?;
    needs("tls_key", "tls_cert", "tls_cert too")?;
    needs("etcd_cert", "etcd_key", "etcd_key too")?;
    needs("etcd_key", "etcd_cert", "etcd_cert too")?;
    needs("client_ca", "tls_cert", "tls_cert and tls_key")?;
    if admin_tls {
        needs("admin_tls", "tls_cert", "tls_cert and tls_key")?;
    }
    Ok(())
}

/// Someone who asks for larger keys or values should not find out from a failed job that no
/// request can carry them.
fn check_limits(settings: &Settings, origins: &Origins) -> Result<(), SettingsError> {
    let limits = settings.limits;
    for (key, bytes) in
        [("key_bytes_max", limits.key_bytes_max), ("value_bytes_max", limits.value_bytes_max)]
    {
        if let Some(origin) = origins.get(key)
            && bytes > limits.request_bytes_max
        {
            let request = show_size(limits.request_bytes_max as u64);
            return Err(origin
                .refuse(format!("{key} is past request_bytes_max = {request}; raise that too")));
        }
    }
    Ok(())
}
