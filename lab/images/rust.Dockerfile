# Stands in for the rust image, with the machine's toolchain.
# The machine's certificate authorities serve cargo alone, and so stay out of Howdah's image.
FROM howdah-lab/debian:13
RUN apt-get update -qq \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends ca-certificates gcc libc6-dev \
 && apt-get clean
COPY bin /usr/local/bin
COPY lib /usr/local/lib
COPY machine-ca.crt /etc/
ENV PATH=/usr/local/bin:/usr/bin CARGO_HTTP_CAINFO=/etc/machine-ca.crt
