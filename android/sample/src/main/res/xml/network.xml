<?xml version="1.0" encoding="utf-8"?>
<network-security-config>
    <!-- Plain HTTP is only for a catalog on your own machine, through `adb reverse`. -->
    <domain-config cleartextTrafficPermitted="true">
        <domain includeSubdomains="false">localhost</domain>
    </domain-config>
</network-security-config>
