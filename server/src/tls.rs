//! Turning the certificate files that the settings name into TLS configurations.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};

use crate::settings::{Settings, TlsFiles};

#[derive(Debug, thiserror::Error)]
#[error("{}: not usable as {role}: {cause}", path.display())]
pub struct TlsError {
    path: PathBuf,
    role: &'static str,
    cause: String,
}

#[derive(Default)]
pub struct Credentials {
    /// Asks for no certificate: the admin address goes by tokens.
    pub admin: Option<Arc<ServerConfig>>,
    /// Nor does this: relays show their job's credential.
    pub relays: Option<Arc<ServerConfig>>,
    /// By tenant. Each trusts that tenant's authority and no other.
    pub tenants: BTreeMap<String, Arc<ServerConfig>>,
}

impl Credentials {
    pub fn load(settings: &Settings) -> Result<Self, TlsError> {
        let Some(files) = &settings.tls else { return Ok(Self::default()) };
        let admin = server_config(files, WebPkiClientVerifier::no_client_auth())?;
        let mut relays = ServerConfig::clone(&admin);
        relays.alpn_protocols = vec![muster_wire::relay::ALPN.into()];
        let mut tenants = BTreeMap::new();
        for tenant in &settings.tenants {
            if let Some(authority) = &tenant.client_ca {
                tenants.insert(tenant.name.clone(), server_config(files, verifier(authority)?)?);
            }
        }
        Ok(Self { admin: Some(admin), relays: Some(relays.into()), tenants })
    }
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

fn blame<E: Display>(path: &Path, role: &'static str) -> impl FnOnce(E) -> TlsError {
    move |cause| TlsError { path: path.into(), role, cause: cause.to_string() }
}

fn read(path: &Path, role: &'static str) -> Result<Vec<u8>, TlsError> {
    let pem = std::fs::read(path).map_err(blame(path, role))?;
    // A byte-order mark would hide the first section's opening line.
    Ok(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem).to_vec())
}

fn certificates(path: &Path, role: &'static str) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let pem = read(path, role)?;
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    let found = found.map_err(blame(path, role))?;
    if found.is_empty() {
        return Err(blame(path, role)("it holds no PEM certificate"));
    }
    Ok(found)
}

fn verifier(authority: &Path) -> Result<Arc<dyn ClientCertVerifier>, TlsError> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority, "client_ca")? {
        roots.add(certificate).map_err(blame(authority, "client_ca"))?;
    }
    WebPkiClientVerifier::builder_with_provider(roots.into(), provider())
        .build()
        .map_err(blame(authority, "client_ca"))
}

fn server_config(
    files: &TlsFiles,
    verifier: Arc<dyn ClientCertVerifier>,
) -> Result<Arc<ServerConfig>, TlsError> {
    let chain = certificates(&files.cert, "tls_cert")?;
    // The parser's own errors can quote the file, which is a secret.
    let key = PrivateKeyDer::from_pem_slice(&read(&files.key, "tls_key")?)
        .map_err(|_| blame(&files.key, "tls_key")("it holds no unencrypted PEM private key"))?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_client_cert_verifier(verifier)
        .with_single_cert(chain, key)
        .map_err(blame(&files.key, "the key of tls_cert"))?;
    // Every connection shows its certificate, so a replaced authority takes effect at once.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}
