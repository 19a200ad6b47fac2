#!/bin/sh
# Prints a line for each FILE that holds a certificate: its name, and the first certificate in
# Base64. Some of these files hold a private key too, of which nothing is printed.
# It first prints `unfinished` if the file MARKER is not empty.
# Usage: MARKER FOLDER FILE...
set -eu
marker=$1
cd "$2"
shift 2

# Reads PEM, and prints the line for `$file`.
print_first_certificate() {
    block='' body=''
    while IFS= read -r line || [ -n "$line" ]; do
        case $block/$line in
        */'-----BEGIN CERTIFICATE-----'*) block=certificate body='' ;;
        certificate/'-----END CERTIFICATE-----'*)
            printf '%s %s\n' "$file" "$body"
            return
            ;;
        *-----*) block='' ;;
        certificate/*) body=$body$line ;;
        esac
    done
}

[ ! -s "$marker" ] || echo unfinished
for file; do
    [ -f "$file" ] || continue
    case $file in
    *.conf)
        sed -n 's/^ *client-certificate-data: *//p' "$file" | base64 -d | print_first_certificate
        ;;
    *) print_first_certificate <"$file" ;;
    esac
done
