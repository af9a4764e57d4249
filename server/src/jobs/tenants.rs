//! Tenants: who a token belongs to, and what their jobs may hold.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use muster_api::TokenHint;
use parking_lot::RwLock;
use rustls::ServerConfig;

use super::access::TenantAccess;
use crate::accounts::{Account, Resource, Scope};
use crate::settings::{DEFAULT_TENANT, Quota, Settings, Token};
use crate::tls::Credentials;

pub struct Tenant {
    pub name: String,
    pub account: Arc<Account>,
    pub(super) tls: RwLock<TlsOffer>,
    pub(super) access: RwLock<TenantAccess>,
}

/// The kinds of TLS that a tenant's jobs can serve.
#[derive(Clone, Default)]
pub struct TlsOffer {
    /// Accepts the certificates of the tenant's authority, if it has one.
    pub for_ranks: Option<Arc<ServerConfig>>,
    /// Asks for no certificate. Present if the server has one of its own.
    pub for_relays: Option<Arc<ServerConfig>>,
}

impl Tenant {
    pub fn new(name: &str, server: &Arc<Account>) -> Arc<Self> {
        let account = server.child(Scope::Tenant);
        Arc::new(Self {
            name: name.into(),
            account,
            tls: RwLock::default(),
            access: RwLock::default(),
        })
    }

    pub fn tls(&self) -> TlsOffer {
        self.tls.read().clone()
    }

    fn set_quota(&self, quota: Quota) {
        self.account.set_limit(Resource::Jobs, quota.jobs);
        self.account.set_limit(Resource::Connections, quota.connections);
        self.account.set_limit(Resource::Keys, quota.keys);
        self.account.set_limit(Resource::Bytes, quota.bytes);
    }
}

/// Whose jobs a request may reach.
#[derive(Clone)]
pub enum Caller {
    Operator,
    Tenant(Arc<Tenant>),
}

impl Caller {
    pub fn sees(&self, tenant: &str) -> bool {
        match self {
            Self::Operator => true,
            Self::Tenant(own) => own.name == tenant,
        }
    }
}

pub struct Tenants {
    pub(super) server: Arc<Account>,
    pub(super) table: RwLock<Table>,
    /// It stands for no caller, so that no route but the one that asks for it can take it.
    metrics_token: RwLock<Option<Token>>,
}

#[derive(Default)]
pub(super) struct Table {
    /// Also those that the settings no longer name, for as long as they have jobs.
    pub by_name: BTreeMap<String, Arc<Tenant>>,
    pub tokens: Vec<KnownToken>,
}

pub(super) struct KnownToken {
    token: Token,
    hint: TokenHint,
    caller: Caller,
    name: String,
    requests: AtomicU64,
}

/// Tells the operator when a token can be removed.
pub struct TokenUse {
    pub tenant: String,
    pub name: String,
    pub requests: u64,
}

impl KnownToken {
    fn new(token: &Token, caller: Caller, name: &str, requests: u64) -> Self {
        let (name, requests) = (name.into(), requests.into());
        Self { token: token.clone(), hint: token.hint(), caller, name, requests }
    }
}

impl Tenants {
    pub fn new(server: Arc<Account>) -> Self {
        let by_name = [(DEFAULT_TENANT.into(), Tenant::new(DEFAULT_TENANT, &server))].into();
        let table = RwLock::new(Table { by_name, tokens: Vec::new() });
        Self { server, table, metrics_token: RwLock::default() }
    }

    /// Puts the settings' tenants in force. One that is left out loses its token and its
    /// authority, and its running jobs go on under its last quota.
    pub fn apply(&self, settings: &Settings, credentials: &Credentials) {
        self.server.set_limit(Resource::Bytes, Some(settings.memory_max));
        self.server.set_has_tenants(!settings.tenants.is_empty());
        let used = self.token_uses().into_iter().map(|it| ((it.tenant, it.name), it.requests));
        let used = BTreeMap::from_iter(used);
        let mut table = self.table.write();
        let Table { by_name, tokens } = &mut *table;
        self.metrics_token.write().clone_from(&settings.metrics_token);
        let operator = settings.operator_token.iter();
        *tokens = operator.map(|it| KnownToken::new(it, Caller::Operator, "", 0)).collect();
        if settings.tenants.iter().all(|tenant| tenant.name != DEFAULT_TENANT) {
            by_name[DEFAULT_TENANT].set_quota(Quota::default());
        }
        for given in &settings.tenants {
            let tenant = by_name.entry(given.name.clone());
            let tenant = tenant.or_insert_with(|| Tenant::new(&given.name, &self.server));
            tenant.set_quota(given.quota);
            tokens.extend(given.tokens.iter().map(|(name, token)| {
                let requests = *used.get(&(given.name.clone(), name.clone())).unwrap_or(&0);
                KnownToken::new(token, Caller::Tenant(tenant.clone()), name, requests)
            }));
        }
        by_name.retain(|name, tenant| name == DEFAULT_TENANT || Arc::strong_count(tenant) > 1);
        for (name, tenant) in by_name {
            let for_ranks = credentials.tenants.get(name).cloned();
            let given = settings.tenants.iter().find(|given| given.name == *name);
            tenant.access.write().networks = given.map_or(Vec::new(), |it| it.networks.clone());
            *tenant.tls.write() = TlsOffer { for_ranks, for_relays: credentials.relays.clone() };
        }
    }

    /// Counts a request against the token. On a server with no tokens, everyone is the operator.
    pub fn identify(&self, presented: Option<&[u8]>) -> Option<Caller> {
        self.find(|known| {
            let is_it = presented.is_some_and(|presented| known.token.matches(presented));
            known.requests.fetch_add(is_it.into(), Relaxed);
            is_it
        })
    }

    /// Whose token probably has this hint.
    pub fn hinted_at(&self, hint: TokenHint) -> Option<Caller> {
        self.find(|known| known.hint == hint)
    }

    fn find(&self, is_it: impl Fn(&KnownToken) -> bool) -> Option<Caller> {
        match &self.table.read().tokens[..] {
            [] => Some(Caller::Operator),
            tokens => tokens.iter().find(|known| is_it(known)).map(|known| known.caller.clone()),
        }
    }

    /// As the log names it: `operator`, or `TENANT/NAME`.
    pub fn name_of(&self, presented: &[u8]) -> Option<String> {
        let table = self.table.read();
        let known = table.tokens.iter().find(|known| known.token.matches(presented))?;
        Some(match &known.caller {
            Caller::Operator => "operator".into(),
            Caller::Tenant(tenant) => format!("{}/{}", tenant.name, known.name),
        })
    }

    pub fn token_uses(&self) -> Vec<TokenUse> {
        let of_tenants = |known: &KnownToken| {
            let Caller::Tenant(tenant) = &known.caller else { return None };
            let (name, requests) = (known.name.clone(), known.requests.load(Relaxed));
            Some(TokenUse { tenant: tenant.name.clone(), name, requests })
        };
        self.table.read().tokens.iter().filter_map(of_tenants).collect()
    }

    pub fn is_metrics_token(&self, presented: &[u8]) -> bool {
        self.metrics_token.read().as_ref().is_some_and(|token| token.matches(presented))
    }

    pub fn named(&self, name: &str) -> Option<Arc<Tenant>> {
        self.table.read().by_name.get(name).cloned()
    }

    pub fn default_tenant(&self) -> Arc<Tenant> {
        self.table.read().by_name[DEFAULT_TENANT].clone()
    }

    /// The tenant of the jobs that `caller` creates.
    pub fn of(&self, caller: &Caller) -> Arc<Tenant> {
        match caller {
            Caller::Tenant(tenant) => tenant.clone(),
            Caller::Operator => self.default_tenant(),
        }
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.table.read().by_name.values().cloned().collect()
    }
}
