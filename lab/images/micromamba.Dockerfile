# Stands in for the micromamba image. It trusts the same certificate authorities as the machine.
FROM howdah-lab/debian:13
COPY micromamba /usr/bin/
COPY machine-ca.crt /etc/
ENV SSL_CERT_FILE=/etc/machine-ca.crt CURL_CA_BUNDLE=/etc/machine-ca.crt MAMBA_SSL_VERIFY=/etc/machine-ca.crt
