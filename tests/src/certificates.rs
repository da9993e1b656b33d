//! A certificate authority that lives as long as a test.

use std::net::IpAddr;

use anyhow::Result;
use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::x509::extension::{
    BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName,
};
use openssl::x509::{X509, X509Builder, X509Name};

/// Issues certificates that are valid for a week.
pub struct Authority {
    certificate: X509,
    key: PKey<Private>,
}

/// A certificate and its key, both in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Authority {
    pub fn new(name: &str) -> Result<Self> {
        let (mut builder, key) = draft(name)?;
        builder.set_issuer_name(&*subject(name)?)?;
        builder.append_extension(BasicConstraints::new().critical().ca().build()?)?;
        builder.append_extension(KeyUsage::new().critical().key_cert_sign().build()?)?;
        builder.sign(&key, MessageDigest::sha256())?;
        Ok(Self { certificate: builder.build(), key })
    }

    /// The authority's own certificate in PEM, for those who are to trust it.
    pub fn certificate(&self) -> Result<String> {
        Ok(String::from_utf8(self.certificate.to_pem()?)?)
    }

    /// The authority's own key in PEM, which some operators keep beside its certificate.
    pub fn key(&self) -> Result<String> {
        Ok(String::from_utf8(self.key.private_key_to_pem_pkcs8()?)?)
    }

    /// A server's identity for these DNS names and IP addresses.
    pub fn server(&self, names: &[&str]) -> Result<Identity> {
        let (mut builder, key) = draft("server")?;
        let mut alternatives = SubjectAlternativeName::new();
        for name in names {
            match name.parse::<IpAddr>() {
                Ok(_) => alternatives.ip(name),
                Err(_) => alternatives.dns(name),
            };
        }
        let alternatives = alternatives.build(&builder.x509v3_context(None, None))?;
        builder.append_extension(alternatives)?;
        builder.append_extension(ExtendedKeyUsage::new().server_auth().build()?)?;
        self.issue(builder, &key)
    }

    /// A client's identity. PostgreSQL takes `common_name` for the role.
    pub fn client(&self, common_name: &str) -> Result<Identity> {
        let (mut builder, key) = draft(common_name)?;
        builder.append_extension(ExtendedKeyUsage::new().client_auth().build()?)?;
        self.issue(builder, &key)
    }

    fn issue(&self, mut builder: X509Builder, key: &PKey<Private>) -> Result<Identity> {
        builder.set_issuer_name(self.certificate.subject_name())?;
        builder.sign(&self.key, MessageDigest::sha256())?;
        Ok(Identity {
            certificate: String::from_utf8(builder.build().to_pem()?)?,
            key: String::from_utf8(key.private_key_to_pem_pkcs8()?)?,
        })
    }
}

fn draft(common_name: &str) -> Result<(X509Builder, PKey<Private>)> {
    const X509_V3: i32 = 2;
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&curve)?)?;
    let mut builder = X509::builder()?;
    builder.set_version(X509_V3)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&*subject(common_name)?)?;
    builder.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    builder.set_not_after(&*Asn1Time::days_from_now(7)?)?;
    builder.set_pubkey(&key)?;
    Ok((builder, key))
}

fn subject(common_name: &str) -> Result<X509Name> {
    let mut name = X509Name::builder()?;
    name.append_entry_by_nid(Nid::COMMONNAME, common_name)?;
    Ok(name.build())
}
