<?xml version="1.0" encoding="utf-8"?>
<manifest xmlns:android="http://schemas.android.com/apk/res/android" package="dev.ptero.npu">
    <uses-sdk android:minSdkVersion="30" />
</manifest>
